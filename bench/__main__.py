"""Check and time every op beside its peers (`run`, the default), or one of the other commands."""

import argparse
import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from tqdm import tqdm

from tricaffe.__main__ import main as tricaffe_main
from tricaffe.ops import tuning_file
from tricaffe.ops.launch import Machine

from . import gpu, store, suite_run
from .cases import SUITES, Case, suite

TABLE = store.ROOT / "ops" / "tuning.json"
COMMANDS = {
    "run": "check and time the cases, and store the results",
    "report": "registers, spills, shared memory and access widths on sm_90; needs no GPU",
    "overhead": "the host's time per call; without a GPU, Triton's launch is left out",
    "fingerprint": "a hash of what each row launches, to compare before and after an edit; needs no GPU",
    "memory": "the peak memory and time of a head's whole training step, beside Partial FC and the unfused losses",
    "fine-tuning": "how far small steps move float32 and bfloat16 centres",
    "detector": "a Mask R-CNN training step, and the cropping of mask targets, before and after the swaps",
    "serving": "Mask and Keypoint R-CNN's inference, and their last steps, before and after the swaps",
    "tune": "`python -m tricaffe tune`, which a rehearsal can run too",
    "adopt": "put the entries of a file that the tuner wrote into ops/tuning.json",
    "compare": "list regressions between two result files",
    "publish": "write the docs' tables and chart from the stored results",
}


def parser() -> argparse.ArgumentParser:
    p = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    p.add_argument(
        "command", nargs="?", default="run", choices=COMMANDS, help="; ".join(map(": ".join, COMMANDS.items()))
    )
    p.add_argument(
        "files", nargs="*", type=Path, help="for compare: the earlier and the later results; for adopt: the files"
    )
    p.add_argument(
        "-k", "--filter", default="", help="a regular expression for case names (for tune: the table's keys)"
    )
    p.add_argument("--suite", choices=SUITES, help="default: sweep on a GPU, cpu otherwise; headline for the reports")
    p.add_argument("--quick", action="store_true", help="tiny shapes and no torch.compile, stored under out/")
    p.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    p.add_argument("--no-compile", action="store_true", help="leave out the torch.compile peers")
    p.add_argument("--no-jax", action="store_true", help="leave out the JAX rows")
    p.add_argument("--arch", default=Machine().arch, help="for fingerprint: the GPU's architecture")
    p.add_argument("--processors", type=int, default=Machine().processors, help="for fingerprint: how many it has")
    p.add_argument(
        "--results",
        type=Path,
        default=store.RESULTS,
        help="the folder in which run stores <hardware>.jsonl. Given another, publish writes its GPU's pages there too",
    )
    p.add_argument("--output", type=Path, help="a file for the rows of run or of a report, or for tune's entries")
    p.add_argument("--commit", help="to store with each row; default: git's, if this is a clone")
    p.add_argument("--threshold", type=float, default=0.05, help="for compare: the slowdown that counts")
    return p


def selected(args: argparse.Namespace, default: str) -> list[Case]:
    cases = [case for case in suite(args.suite or default) if re.search(args.filter, case.name)]
    if not cases:
        sys.exit(f"no case matches {args.filter!r}")
    return cases


def run(args: argparse.Namespace) -> int:
    name = args.suite or ("quick" if args.quick else "sweep" if args.device == gpu.DEVICE else "cpu")
    head = store.environment(args.device)
    if "machine" in head:
        gpu.pin_compiler()
    job = suite_run.Job(
        name,
        args.device,
        head,
        args.commit or store.commit(),
        args.output or (Path("out/quick.jsonl") if args.quick else store.path_in(args.results, head)),
        compiled=not (args.quick or args.no_compile),
        in_jax=not args.no_jax and ("jax-triton" if args.device == gpu.DEVICE else "jax") in head["versions"],
        budget=0.01 if args.quick else 0.1,
    )
    failed = suite_run.run(job, selected(args, name))
    print(f"Results are in {job.path}", *(f"FAILED {name}" for name in failed), sep="\n")
    return int(bool(failed))


def listing(args: argparse.Namespace) -> Iterator[Mapping[str, object]]:
    from . import detector, fine_tuning, memory, overhead, serving

    if args.command == "overhead":
        return overhead.rows(args.device)
    if args.command == "memory":
        return memory.rows(memory.QUICK if args.quick else memory.FULL, args.device)
    if args.command == "fine-tuning":
        return fine_tuning.rows(fine_tuning.QUICK if args.quick else fine_tuning.FULL, args.device)
    if args.command == "detector":
        return detector.rows(detector.QUICK if args.quick or gpu.REHEARSAL else detector.FULL, args.device)
    if args.command == "serving":
        return serving.rows(serving.QUICK if args.quick or gpu.REHEARSAL else serving.FULL, args.device)
    from . import fingerprint, report  # only these need Triton

    cases = selected(args, "headline")
    if args.command == "fingerprint":
        in_jax = not args.no_jax and "jax" in store.environment("cpu")["versions"]
        return fingerprint.rows(cases, Machine(args.arch, args.processors), in_jax)
    return report.rows(cases)


def adopt(path: Path) -> None:
    """Make a tuner's file part of the built-in table."""
    tuned, table = tuning_file.read(path), json.loads(TABLE.read_text())
    for key, entry in tuning_file.checked(tuned.entries).items():
        if entry:
            section = table.setdefault(tuned.arch, {})
            section[key] = section.get(key, {}) | entry
    TABLE.write_text(tuning_file.formatted(table))


def main() -> int:
    args = parser().parse_args()
    if args.command == "compare":
        if len(args.files) != 2:
            sys.exit("compare takes two result files")
        slower = list(store.regressions(args.files[0], args.files[1], args.threshold))
        print("\n".join(slower) or "No regressions.")
        return int(bool(slower))
    if args.command in ("report", "overhead", "fingerprint", "memory", "fine-tuning", "detector", "serving"):
        rows = list(tqdm(listing(args), args.command, unit=" rows", disable=None))
        print(store.table(list(rows[0]), [list(row.values()) for row in rows]))
        if args.output:
            args.output.parent.mkdir(parents=True, exist_ok=True)
            commit = {"commit": args.commit or store.commit()}
            args.output.write_text("".join(json.dumps({**row, **commit}) + "\n" for row in rows))
    elif args.command == "tune":
        return tricaffe_main(
            ["tune", "-k", args.filter, *(["--output", str(args.output)] if args.output else [])], gpu.GPU
        )
    elif args.command == "adopt":
        for path in args.files:
            adopt(path)
    elif args.command == "publish":
        from .publish import publish as write_docs

        write_docs(args.results)
    else:
        return run(args)
    return 0


if __name__ == "__main__":
    sys.exit(main())
