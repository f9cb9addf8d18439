"""The ``sciload`` command's arguments. Until they are parsed, nothing slow is imported."""

import argparse
import gc
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ..core.errors import SciloadError, UsageError

OK, BAD_DATA, BAD_USAGE, UNLIKE, INTERRUPTED = 0, 1, 2, 3, 130
CLASSES = {
    "fits": "FitsDataset",
    "cutouts": "FitsCutoutDataset",
    "table": "FitsTableDataset",
    "hdf5": "Hdf5Dataset",
    "jag": "JagDataset",
    "images": "ImageDataset",
}

_EXIT_CODES = """exit codes:
  0  all is well
  1  a file is missing or unreadable
  2  the command or an option is wrong
  3  (check) every sample is readable, but their shapes or dtypes differ"""


def _at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"{text} is less than {least}")
        return int(text)

    return whole_number


def _dataset_options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a file, folder, glob, URL or list of files"
    )
    add = parser.add_argument_group("what to read").add_argument
    add("--format", choices=list(CLASSES), help="by default, told from the files")
    many: dict[str, Any] = {"action": "append", "default": []}
    add("--hdu", **many, help="FITS: an index, EXTNAME or EXTNAME,EXTVER; may be repeated")
    add("--header", **many, metavar="KEYWORD", help="FITS: a keyword to output; may be repeated")
    add("--bands", metavar="g,r,i", help="FITS: bands to stack as channels")
    add("--size", type=_at_least(1), metavar="N", help="FITS: read cutouts of this many pixels")
    add("--catalog", metavar="FILE", help="FITS: where the cutouts are (default: on a grid)")
    add("--column", **many, help="a column of the table or catalogue; may be repeated")
    add("--field", **many, metavar="[NAME=]PATH", help="HDF5: an array; may be repeated")
    add("--samples", choices=["rows", "groups", "files"], help="HDF5: what one sample is")
    add("--prototext", **many, metavar="FILE", help="JAG: an LBANN config; may be repeated")
    add("--color", choices=["rgb", "bgr", "gray", "ycbcr", "any"], help="images (default: any)")
    add("--pages", metavar="N|all", help="images: which page of a stack")
    add("-O", "--option", **many, metavar="NAME=VALUE", help="any argument of the dataset's class")
    return parser


def _parser() -> argparse.ArgumentParser:
    style: dict[str, Any] = {"formatter_class": argparse.RawDescriptionHelpFormatter}
    style["epilog"] = _EXIT_CODES
    about = "Look at, check and time FITS, HDF5 and image files as PyTorch datasets."
    parser = argparse.ArgumentParser("sciload", description=about, **style)
    parser.add_argument("--version", action="store_true", help="print the version")
    commands, shared = parser.add_subparsers(dest="command", metavar="COMMAND"), _dataset_options()

    def command(name: str, text: str) -> Any:
        parents = [] if name == "demo" else [shared]
        sub = commands.add_parser(name, help=text, description=text, parents=parents, **style)
        return sub.add_argument

    command("info", "describe some files, and the dataset that they make")
    add = command("check", "read every sample, and report failures and differing shapes or dtypes")
    add("--good", metavar="FILE", help="list there the largest group of readable, like files")
    add("--ragged", action="store_true", help="let shapes differ")
    add("--all", action="store_true", help="print every error and group, not the first ten")
    add = command("show", "draw some samples to a PNG file")
    add("-o", "--output", default="samples.png", metavar="FILE", help="default: samples.png")
    add("-n", "--count", type=_at_least(1), metavar="N", help="how many samples")
    add("--index", type=int, action="append", metavar="I", help="a sample; may be repeated")
    add("--stretch", choices=["zscale", "asinh", "minmax"], help="default: by format")
    command("index", "index HDF5 files ahead of training, a share on each rank of torchrun or srun")
    add = command(
        "bench", "time a shuffled DataLoader on your files; FITS images also with astropy"
    )
    add("--batch-size", type=_at_least(1), metavar="N", help="default: 256, or 64 MB if less")
    add("--workers", type=_at_least(0), action="append", metavar="N", help="may be repeated")
    add("--seconds", type=float, default=3, metavar="S", help="for each timing (default: 3)")
    add = command("demo", "train a small model on a synthetic survey, or on your FITS images")
    add("folder", nargs="?", metavar="FOLDER", help="a folder of FITS images of any shapes")
    return parser


def _commands(alone: bool) -> Any:
    """Import torch and the rest. If the process is ours, the collector passes over all that."""
    if alone:
        gc.disable()
    from . import commands

    if alone:
        gc.freeze()
        gc.enable()
    return commands


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, by default the process's, and return its exit code."""
    parser = _parser()
    args = parser.parse_args(argv)
    if args.version:
        from importlib.metadata import version

        print("sciload", version("torch-sciload"))
        return OK
    if args.command is None:
        parser.print_help(sys.stderr)
        return BAD_USAGE
    if hasattr(sys.stdout, "reconfigure"):  # file names need not be valid text
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = getattr(_commands(alone=argv is None), args.command)(args)
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # as after `| head`; without this, Python's last flush fails too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BAD_DATA
    except (SciloadError, OSError) as error:
        flags = [n for n in ("pages", "color", "size", "bands") if f" {n}=" in str(error)]
        hints = "".join(f" Here {name}= is --{name}." for name in flags)
        print(f"sciload: {error}{hints}", file=sys.stderr)
        return BAD_USAGE if isinstance(error, UsageError) else BAD_DATA
    except KeyboardInterrupt:
        return INTERRUPTED
