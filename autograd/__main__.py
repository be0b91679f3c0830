"""`python -m tricaffe check`."""

import argparse
import sys
from collections.abc import Sequence

from tricaffe._check import FRAMEWORKS, check


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tricaffe")
    summary = "Run each op forward and backward, against its formula in float64 on the CPU. Exits 1 on any failure."
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "check", help=summary, description=summary
    )
    command.add_argument("--framework", choices=FRAMEWORKS, help="default: each one that is installed")
    command.add_argument("--device", help="such as cpu, cuda:1, mps or tpu; default: an accelerator, if there is one")
    options = parser.parse_args(arguments)
    return 0 if check(options.framework, options.device) else 1


if __name__ == "__main__":
    sys.exit(main())
