"""`python -m tricaffe check` and `python -m tricaffe tune`."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tricaffe._check import FRAMEWORKS, check
from tricaffe.ops.tuning_file import VARIABLE

if TYPE_CHECKING:
    from tricaffe._tune.gpu import Gpu

COMMANDS = {
    "check": "Run each op forward and backward, against its formula in float64 on the CPU. Exits 1 on any failure.",
    "tune": f"Time each kernel's candidates on this GPU, and save the fastest right ones in a file for {VARIABLE}.",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tricaffe")
    commands = parser.add_subparsers(dest="command", required=True)
    checking, tuning = (commands.add_parser(name, help=text, description=text) for name, text in COMMANDS.items())
    checking.add_argument("--framework", choices=FRAMEWORKS, help="default: each one that is installed")
    checking.add_argument("--device", help="such as cpu, cuda:1, mps or tpu; default: an accelerator, if there is one")
    tuning.add_argument("-k", dest="pattern", default="", help="a regular expression for the entries, such as roi")
    tuning.add_argument(
        "--output", type=Path, help="the file to write or add to; default: tricaffe-<architecture>.json"
    )
    return parser


def _tune(pattern: str, output: Path | None, gpu: "Gpu | None") -> int:
    os.environ.pop(VARIABLE, None)  # candidates compete with the built-in table, and the file may not exist yet
    try:
        from tricaffe._tune import RefusedError, tune
        from tricaffe._tune.gpu import Gpu
    except ModuleNotFoundError as error:
        sys.exit(f"tuning needs {error.name}: pip install 'tricaffe[torch]'. The file that it writes serves JAX too")
    try:
        return 0 if tune(pattern, output, gpu or Gpu()) else 1
    except RefusedError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Stopped. The finished entries are saved, and -k picks others to add to them.")


def main(arguments: Sequence[str] | None = None, gpu: "Gpu | None" = None) -> int:
    options = _parser().parse_args(arguments)
    if options.command == "tune":
        return _tune(options.pattern, options.output, gpu)
    return 0 if check(options.framework, options.device) else 1


if __name__ == "__main__":
    sys.exit(main())
