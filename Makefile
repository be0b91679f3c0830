SHELL := bash
.SHELLFLAGS := -o pipefail -c
PYTHON ?= python3
JOBS ?= 2
MINUTES ?= 30
# Logical cores, as far as this process may use them.
CORES ?= $(shell env -u OMP_NUM_THREADS OMP_THREAD_LIMIT=16 nproc)
RESULTS ?= out/gpu-check
REHEARSED ?= gpu-check gpu-tune
OLDEST_TORCH := 2.11
OLDEST_TORCHVISION := 0.26
OLDEST_TRITON := 3.6
NEWEST_TRITON := 3.9

BIN := .venv/bin
OLDEST := .venv/triton-$(OLDEST_TRITON)
OLD_TORCH := .venv/torch-$(OLDEST_TORCH)
NEWEST := .venv/triton-$(NEWEST_TRITON)
DETECTORS := .venv/detectors
DETECTOR_FILES := $(patsubst %,tests/autograd/torch/nn/test_%.py,detectors functions masks)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(JOBS) --dist loadgroup
# Puts a folder ahead of the caller's PYTHONPATH.
first = PYTHONPATH="$(CURDIR)/$(1)$${PYTHONPATH:+:$$PYTHONPATH}"
ON_OLDEST_VERSIONS := $(call first,$(OLDEST):$(CURDIR)/$(OLD_TORCH))
OFFLINE := $(call first,build/gpu-check) PYTHONUNBUFFERED=1 $(PYTHON)
OFFLINE_PYTEST = OMP_NUM_THREADS=1 $(OFFLINE) -m pytest -n $(CORES) --dist loadgroup
# The files with the longest tests come first.
GPU_FILES := tests/autograd/torch/nn/test_sharded.py $(patsubst %,tests/ops/test_%.py,gpu launch repeated_calls contract power roi_align roi_align_boxes step keypoints) \
	tests/autograd/torch/nn/test_functions.py tests/autograd/torch/test_rounding.py tests/autograd/torch/test_optim.py
# Runs a command, and keeps its output in $(RESULTS)/NAME.log. If it fails, NAME is added to the shell's `failed`.
logged = { $(2); } 2>&1 | tee "$(RESULTS)/$(1).log" || failed="$$failed $(1)"
bench = $(OFFLINE) -m bench $(1) $(if $(COMMIT),--commit "$(COMMIT)")
TIMINGS = $(call logged,timings,$(call bench,--suite first --results "$(RESULTS)" $(ARGS))); $(PUBLISH)
PUBLISH = $(call logged,publish,$(call bench,publish --results "$(RESULTS)"))
TESTS = $(call logged,tests,$(OFFLINE_PYTEST) $(GPU_FILES) -m "gpu_check and early")
# No step keeps a later one from running.
steps = mkdir -p "$(RESULTS)"; failed=; $(1); echo "The results and logs are in $(RESULTS)"; \
	[ -z "$$failed" ] || { echo "FAILED:$$failed"; exit 1; }
# Runs the property suite with one new seed after another, until a run fails or one ends after the time is up.
fuzz = end=$$(($$(date +%s) + 60 * $(MINUTES))); while :; do \
	export TRICAFFE_SEED=$$(date +%s); echo "TRICAFFE_SEED=$$TRICAFFE_SEED"; \
	$(1) -q tests/properties $(ARGS) || exit 1; [ $$(date +%s) -lt $$end ] || break; done

.PHONY: help demo test test-slow fuzz lint docs test-oldest test-newest test-detectors bench
.PHONY: gpu-timings gpu-tests gpu-check gpu-check-rest gpu-tune gpu-rehearsal gpu-fuzz gpu-sanitize has-gpu offline-install
.NOTPARALLEL:

help:
	@echo "make demo            train a small model through the kernels"
	@echo "make test            lint, then run the tests that need no other process"
	@echo "make test-slow       the rest: offline compiles, inductor, several ranks, the wheel and the examples"
	@echo "make fuzz            the property tests with fresh seeds, for MINUTES=$(MINUTES)"
	@echo "make lint            ruff and mypy"
	@echo "make docs            build the manual and the reference as a site in build/site"
	@echo "make test-oldest     a short pass on PyTorch $(OLDEST_TORCH) and Triton $(OLDEST_TRITON)"
	@echo "make test-newest     every op once, and the offline compile, on Triton $(NEWEST_TRITON), which JAX users get"
	@echo "make test-detectors  the swaps against the real detectron2 and mmdetection; needs Linux, micromamba and gcc"
	@echo "make bench           time every op beside its peers (options go in ARGS=...)"
	@echo "make gpu-timings     the main timings, RoIAlign first, offline: PYTHON=$(PYTHON), RESULTS=$(RESULTS), COMMIT="
	@echo "make gpu-tests       the main GPU tests, offline too"
	@echo "make gpu-check       both"
	@echo "make gpu-check-rest  the other GPU tests and headline timings, and a whole detector"
	@echo "make gpu-tune        python -m tricaffe tune, then check with its file; TUNED=roi picks entries"
	@echo "make gpu-rehearsal   gpu-check and gpu-tune without a GPU, at tiny sizes; or REHEARSED=gpu-check-rest"
	@echo "make gpu-fuzz        make fuzz, offline too"
	@echo "make gpu-sanitize    every op under compute-sanitizer's memcheck and racecheck, offline too"

demo: .venv/has-demo
	$(BIN)/python docs/examples/demo.py $(ARGS)

test: lint
	$(PYTEST) -m "not slow" $(ARGS)

# The stored GPU figures are compared with what their own Triton compiles today.
test-slow: .venv/has-test $(OLDEST)/complete
	$(PYTEST) -m slow $(ARGS)

fuzz: .venv/has-test
	@$(call fuzz,$(PYTEST))

# mypy cannot follow the renamed folders of an editable install, so it reads links laid out as the wheel is.
lint: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed/tricaffe
	ln -s "$(CURDIR)"/autograd/* "$(CURDIR)/ops" build/typed/tricaffe/
	MYPYPATH=build/typed $(BIN)/mypy -p tricaffe -p bench

# mkdocstrings reads the docstrings from a copy laid out as the wheel is. A broken link fails the build.
docs: .venv/has-docs
	rm -rf build/documented && mkdir -p build/documented
	cp -R autograd build/documented/tricaffe && cp -R ops build/documented/tricaffe/ops
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict
	@echo "To read and search it: $(PYTHON) -m http.server --bind 127.0.0.1 --directory build/site"

test-oldest: .venv/has-test $(OLDEST)/complete $(OLD_TORCH)/complete
	$(ON_OLDEST_VERSIONS) $(BIN)/python -c 'import torch, triton; found = torch.__version__, triton.__version__; \
		assert found[0].startswith("$(OLDEST_TORCH).") and found[1].startswith("$(OLDEST_TRITON)."), found'
	$(ON_OLDEST_VERSIONS) $(PYTEST) -m oldest

test-newest: .venv/has-test $(NEWEST)/complete
	$(call first,$(NEWEST)) $(PYTEST) tests/ops/test_contract.py tests/ops/test_offline.py -m newest

# They need their own PyTorch. Without them these tests would skip, so here a skip fails.
test-detectors: $(DETECTORS)/complete
	OMP_NUM_THREADS=1 $(DETECTORS)/bin/python -m pytest -n $(JOBS) --no-skips $(DETECTOR_FILES) $(ARGS)

bench: .venv/has-bench
	$(BIN)/python -m bench $(ARGS)

has-gpu:
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("this needs a GPU, and PyTorch sees none")'

# setuptools would pack whatever an earlier build left in build/lib.
offline-install:
	rm -rf build/gpu-check build/lib
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --target build/gpu-check .

gpu-timings: has-gpu offline-install
	@$(call steps,$(TIMINGS))

gpu-tests: has-gpu offline-install
	@$(call steps,$(TESTS))

gpu-check: has-gpu offline-install
	@$(call steps,$(TIMINGS); $(TESTS))

gpu-check-rest: has-gpu offline-install
	@$(call steps, \
		$(call logged,tests-rest,$(OFFLINE_PYTEST) $(GPU_FILES) -m "gpu_check and not early"); \
		$(call logged,timings-rest,$(call bench,--suite headline --results "$(RESULTS)" $(ARGS))); \
		$(call logged,overhead,$(call bench,overhead --output "$(RESULTS)/reports/overhead.jsonl")); \
		$(call logged,detector,$(call bench,detector --output "$(RESULTS)/reports/detector.jsonl")); \
		$(call logged,serving,$(call bench,serving --output "$(RESULTS)/reports/serving.jsonl")); $(PUBLISH))

gpu-tune: has-gpu offline-install
	@$(call steps, \
		$(call logged,tune,$(call bench,tune -k '$(TUNED)' --output "$(RESULTS)/tuned.json") && \
			TRICAFFE_TUNING="$(RESULTS)/tuned.json" $(OFFLINE) -m tricaffe check --framework torch))

# On the oldest versions, which machines with a GPU often have. The other tests cover the newest.
gpu-rehearsal: .venv/has-test $(OLDEST)/complete $(OLD_TORCH)/complete
	rm -rf build/rehearsal
	$(ON_OLDEST_VERSIONS) TRICAFFE_REHEARSAL=1 TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= JAX_PLATFORMS=cpu \
		$(MAKE) --old-file has-gpu $(REHEARSED) PYTHON=$(BIN)/python RESULTS=build/rehearsal \
		TUNED='roi_order|loss/small|one_hot/2'

gpu-fuzz: has-gpu offline-install
	@$(call fuzz,$(OFFLINE_PYTEST))

# Without PyTorch's caching allocator, each tensor is an allocation of its own, whose ends memcheck can see.
gpu-sanitize: has-gpu offline-install
	for tool in memcheck racecheck; do \
		$(call first,build/gpu-check) PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			$(PYTHON) -m pytest tests/ops tests/properties -m sanitized || exit 1; \
	done

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-demo .venv/has-bench .venv/has-docs: .venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[$*]"
	touch $@

# JAX's CUDA plugin lowers for a GPU that is not there, and needs none of the CUDA libraries for that.
.venv/has-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[test]"
ifeq ($(shell uname -s),Linux)
	$(BIN)/pip install --no-deps "jax-cuda12-plugin==$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)')"
endif
	touch $@ .venv/has-demo .venv/has-bench

$(DETECTORS)/complete: tests/support/install_detectors.sh | $(BIN)/pip
	bash $< "$(CURDIR)/$(@D)"
	touch $@

.venv/triton-%/complete: | $(BIN)/pip
	rm -rf $(@D)
	$(BIN)/pip install --no-deps --target $(@D) "triton==$*.*"
	touch $@

# It runs on the CUDA libraries that the newer PyTorch brought.
$(OLD_TORCH)/complete: | $(BIN)/pip
	rm -rf $(@D)
	$(BIN)/pip install --no-deps --target $(@D) "torch==$(OLDEST_TORCH).*" "torchvision==$(OLDEST_TORCHVISION).*"
	touch $@
