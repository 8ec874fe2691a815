"""`specdec-lab init` and `specdec-lab check`: hand the lessons out, and mark them."""

import sys
from argparse import ArgumentParser, Namespace
from glob import glob
from itertools import chain
from pathlib import Path

from specdec_lab.course.handout import hand_out
from specdec_lab.tools.cli import Command
from specdec_lab.tools.cli_options import positive_integer


def add_init_options(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="your answers there are carried into new lessons")
    edition = parser.add_mutually_exclusive_group().add_argument
    edition("--student", action="store_true", help="leave the solutions out; DIR remembers this")
    edition("--solutions", action="store_true", help="put them back in")
    parser.add_argument(
        "--reset",
        nargs="+",
        default=[],
        metavar="LESSON",
        help="such as 02: write it afresh, and keep the old copy beside it",
    )


def init(args: Namespace) -> None:
    student = args.student if args.student or args.solutions else None
    hand_out(args.folder.expanduser(), student, args.reset)


def add_check_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "notebooks", type=Path, nargs="+", metavar="NOTEBOOK", help="its code runs as you"
    )
    parser.add_argument(
        "--timeout",
        type=positive_integer,
        default=600,
        metavar="SECONDS",
        help="a cell; default: %(default)s",
    )


def check(args: Namespace) -> int:
    from specdec_lab.course.marking import mark  # Jupyter is slow to import

    all_passed = True
    for path in chain.from_iterable(map(_matches, args.notebooks)):
        try:
            marks = mark(path, args.timeout)
        except (ValueError, OSError) as error:  # one bad file must not stop a class's marking
            print(f"specdec-lab: {error}", file=sys.stderr)
            all_passed = False
        else:
            print(f"{path}\n{marks}\n", flush=True)
            all_passed &= marks.passed == len(marks.reports)
    return 0 if all_passed else 1


def _matches(pattern: Path) -> list[Path]:
    """The shells of Windows pass `*.ipynb` on as it is."""
    if pattern.exists():
        return [pattern]
    names = glob(str(pattern))  # noqa: PTH207 (`Path.glob` refuses an absolute pattern)
    return sorted(map(Path, names)) or [pattern]


COMMANDS = [
    Command(init, add_init_options, "write the lessons into a folder"),
    Command(check, add_check_options, "run a learner's notebook, and report each exercise"),
]
