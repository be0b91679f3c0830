#!/usr/bin/env bash
# Usage: install_detectors.sh FOLDER. Fills it with detectron2, mmcv, mmdetection, mmrotate and this checkout, for a CPU.
set -euo pipefail
prefix=$1
packages=$prefix/lib/python3.11/site-packages
for tool in micromamba gcc nm; do
  command -v $tool >/dev/null || { echo "make test-detectors needs $tool" >&2; exit 1; }
done
conda() { micromamba "$@" --override-channels --channel conda-forge; }
python() { "$prefix/bin/python" "$@"; }
wheels() { python -m pip install --quiet --no-warn-conflicts "$@"; }

# The two compiled extensions below read tensors as PyTorch laid them out until 2.12. On 2.13 they load, and misread.
rm -rf "$prefix"
conda create --yes --quiet --prefix "$prefix" python=3.11 pip 'setuptools>=77,<82' \
  'pytorch=2.12.1=cpu*' 'torchvision=0.27.1=cpu*' 'numpy>=2' scipy ml_dtypes 'cuda-cudart=12.9'

# The solver refuses these builds, which are for PyTorch 2.10 and for CUDA. A list of addresses is installed unsolved.
echo @EXPLICIT >"$prefix/builds.txt"
for build in 'mmcv=2.2.0=cpu_py311*_10' 'detectron2=0.6=cuda129py311*_19'; do
  conda search --json "$build" | python -c '
import json, sys
found = json.load(sys.stdin)["result"]["pkgs"][0]
print(found["url"], found["md5"], sep="#")' >>"$prefix/builds.txt"
done
micromamba install --yes --quiet --prefix "$prefix" --file "$prefix/builds.txt"

# detectron2's extension names PyTorch's CUDA library, which it never calls on a CPU. In this one, each function aborts.
{
  echo '#include <stdlib.h>'
  nm --dynamic --undefined-only --format=just-symbols "$packages"/detectron2/_C.*.so |
    sed -nE 's/^(_ZNK?3c104cuda.*)/void \1(void) { abort(); }/p'
} | gcc -shared -fPIC -x c - -o "$prefix/lib/libc10_cuda.so"

wheels addict cloudpickle fvcore==0.1.5.post20221221 hypothesis iopath==0.1.9 matplotlib numba omegaconf \
  opencv-python-headless pycocotools pytest pytest-xdist regex rich shapely six terminaltables tqdm yapf
wheels --no-deps e2cnn==0.2.3 mmdet==3.3.0 mmengine==0.10.7 mmrotate==1.0.0rc1
wheels --no-deps --no-build-isolation --editable "$(dirname "$0")/../.."

# Both refuse newer versions of their own dependencies, and mmrotate has an import that ended with Python 3.9.
sed -i -E 's/^(\w+_maximum_version = ).*/\1"99.0.0"/' "$packages"/mm{det,rotate}/__init__.py
sed -i 's/collections import Sequence/collections.abc import Sequence/' "$packages"/mmrotate/models/detectors/*.py
