"""Check and time every op beside its peers (`run`, the default), or one of the other commands."""

import argparse
import json
import multiprocessing
import os
import re
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from tqdm import tqdm

from tricaffe.ops.launch import Machine

from . import runner, store
from .cases import SUITES, Case, suite

COMMANDS = {
    "run": "check and time the cases, and store the results",
    "report": "registers, spills, shared memory and access widths on sm_90; needs no GPU",
    "traffic": "the bytes that each kernel asks for, beside the floor; needs no GPU",
    "overhead": "our Python time per call, without the launches; needs no GPU",
    "fingerprint": "a hash of what each row launches, to compare before and after an edit; needs no GPU",
    "fusion": "the streaming ops under torch.compile, with and without portable()",
    "memory": "the peak of a head's whole training step, beside Partial FC and the unfused losses",
    "tune": "try block sizes on this GPU and update ops/tuning.json",
    "compare": "list regressions between two result files",
    "publish": "write the docs' tables and chart from the stored results",
}


def parser() -> argparse.ArgumentParser:
    gpu = torch.cuda.is_available()
    p = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    p.add_argument(
        "command", nargs="?", default="run", choices=COMMANDS, help="; ".join(map(": ".join, COMMANDS.items()))
    )
    p.add_argument("files", nargs="*", type=Path, help="for compare: the earlier and the later results")
    p.add_argument(
        "-k", "--filter", default="", help="a regular expression for case names (for tune: table keys, by commas)"
    )
    p.add_argument("--suite", choices=SUITES, help="default: sweep on a GPU, cpu otherwise; headline for the reports")
    p.add_argument("--quick", action="store_true", help="tiny shapes and no torch.compile, stored under out/")
    p.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if gpu else "cpu")
    p.add_argument("--no-compile", action="store_true", help="leave out the torch.compile peers")
    p.add_argument("--no-jax", action="store_true", help="leave out the JAX rows")
    p.add_argument("--arch", default=Machine().arch, help="for fingerprint: the GPU's architecture")
    p.add_argument("--processors", type=int, default=Machine().processors, help="for fingerprint: how many it has")
    p.add_argument("--output", type=Path, help="for run, by default bench/results/<hardware>.jsonl")
    p.add_argument("--threshold", type=float, default=0.05, help="for compare: the slowdown that counts")
    return p


def selected(args: argparse.Namespace, default: str) -> list[Case]:
    cases = [case for case in suite(args.suite or default) if re.search(args.filter, case.name)]
    if not cases:
        sys.exit(f"no case matches {args.filter!r}")
    return cases


def add_fingerprints(writer: store.Writer, case: Case, rows: list[store.Row]) -> None:
    from .fingerprint import of_row

    for row in rows:
        writer.add(row | {"fingerprint": of_row(case, row["pass"], row["by"], Machine(**writer.head["machine"]))})


def run(args: argparse.Namespace) -> int:
    name = args.suite or ("quick" if args.quick else "sweep" if args.device == "cuda" else "cpu")
    cases, head = selected(args, name), store.environment(args.device)
    compiled = not (args.quick or args.no_compile)
    in_jax = not args.no_jax and ("jax-triton" if args.device == "cuda" else "jax") in head["versions"]
    writer = store.Writer(args.output or (Path("out/quick.jsonl") if args.quick else store.default_path(head)), head)
    if compiled and args.device == "cuda":
        with ProcessPoolExecutor(max((os.cpu_count() or 1) * 3 // 4, 1), multiprocessing.get_context("spawn")) as pool:
            jobs = [pool.submit(runner.precompile, name, case.name) for case in cases]
            for job in tqdm(jobs, "compiling", disable=None):
                job.exception()  # a real fault shows again below
    wrong = 0
    for case in tqdm(cases, "timing", disable=None):
        ours = []
        try:
            for row in runner.measure(case, args.device, compiled, in_jax, budget=0.01 if args.quick else 0.1):
                writer.add(row)
                time = store.clock(row)
                result = f"{time['ms']:9.4f} ms" if time else "out of memory"
                share = f"{row['of_ceiling']:5.0%} of the ceiling" if "of_ceiling" in row else ""
                tqdm.write(f"{case.name:58} {row['pass']:8} {row['by']:20} {result} {share}")
                if row["by"] in store.OURS:
                    ours.append(row)
            if "machine" in head:  # after the timings are saved, so that a failure here loses none
                add_fingerprints(writer, case, ours)
        except Exception as error:  # GPU time is scarce: go on to the other cases
            wrong += 1
            tqdm.write(f"FAILED {case.name}: {type(error).__name__}: {error}")
        runner.release(args.device)
    print(f"Results are in {writer.path}")
    return int(wrong > 0)


def listing(args: argparse.Namespace) -> Iterator[Mapping[str, object]]:
    from . import fingerprint, fusion, memory, overhead, report, traffic

    if args.command == "overhead":
        return overhead.rows()
    if args.command == "memory":
        return memory.rows(memory.QUICK if args.quick else memory.FULL, args.device)
    if args.command == "fusion":
        return fusion.rows([x for x in selected(args, "cpu") if " 64MB float32" in x.name], args.device)
    cases = selected(args, "headline")
    if args.command == "fingerprint":
        in_jax = not args.no_jax and "jax" in store.environment("cpu")["versions"]
        return fingerprint.rows(cases, Machine(args.arch, args.processors), in_jax)
    return report.rows(cases) if args.command == "report" else traffic.rows(args.suite or "headline", cases)


def main() -> int:
    args = parser().parse_args()
    if args.command == "compare":
        if len(args.files) != 2:
            sys.exit("compare takes two result files")
        slower = list(store.regressions(args.files[0], args.files[1], args.threshold))
        print("\n".join(slower) or "No regressions.")
        return int(bool(slower))
    if args.command in ("report", "traffic", "overhead", "fusion", "fingerprint", "memory"):
        from . import publish

        rows = list(tqdm(listing(args), args.command, unit=" rows", disable=None))
        print(publish.table(list(rows[0]), [list(row.values()) for row in rows]))
        if args.output:
            args.output.parent.mkdir(parents=True, exist_ok=True)
            args.output.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif args.command == "tune":
        from .tune import tune

        if args.device != "cuda":
            sys.exit("tune needs a GPU")
        tune(args.filter)
    elif args.command == "publish":
        from .publish import publish as write_docs

        write_docs()
    else:
        return run(args)
    return 0


if __name__ == "__main__":
    sys.exit(main())
