"""The ``sciload`` command."""

import argparse
import importlib.metadata
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..core.errors import SciloadError, UsageError
from ..core.files import is_url
from .bench import AstropyDataset, bench
from .card import aligned
from .opening import CLASSES, Recipe, recipe
from .scanning import plural

OK, BAD_DATA, BAD_USAGE, UNLIKE, INTERRUPTED = 0, 1, 2, 3, 130

_MOST_LISTED = 70
_EXIT_CODES = """exit codes:
  0  all is well
  1  a file is missing or unreadable
  2  the command or an option is wrong
  3  (check) every sample is readable, but their shapes or dtypes differ"""


def _info(args: argparse.Namespace) -> int:
    """describe some files, and the dataset that they make"""
    plan = recipe(args)
    file, entries = plan.listed
    rows = [(e.name, e.kind, str(e.shape or ""), e.detail[:200]) for e in entries[:_MOST_LISTED]]
    if rows:
        more = ["..."] * (len(entries) > len(rows))
        print("\n  ".join([f"{file}:", *aligned(rows), *more]), end="\n\n")
    print(plan, flush=True)
    dataset = plan.open()
    if len(dataset):
        dataset[0]  # a repr would hide the failure from the exit code
    print(dataset)
    return OK


def _check(args: argparse.Namespace) -> int:
    """read every sample, and report failures and differing shapes or dtypes"""
    plan = recipe(args)
    _refuse_input(args.good, plan)
    # The report will name each file that is skipped here.
    logging.getLogger("torch_sciload").addFilter(quiet := lambda r: "Skipping" not in str(r.msg))
    try:
        dataset = plan.open(on_error="skip")
    finally:
        logging.getLogger("torch_sciload").removeFilter(quiet)
    if args.good and len(dataset) != len(dataset.files):
        raise UsageError("--good lists files, so it needs one sample a file. Leave it out.")
    report = dataset.check(ragged=dataset.outputs if args.ragged else ())
    print(report.text(None if args.all else 10))
    if args.good:
        good = [dataset.files[file] for file in dataset._locality()[0][report.good.indices]]
        Path(args.good).write_bytes(b"".join(os.fsencode(path) + b"\n" for path in good))
        print(f"Listed the good files, {len(good):,} of {len(plan.files):,}, in {args.good}")
    return BAD_DATA if report.errors or report.skipped_files else OK if report.ok else UNLIKE


def _show(args: argparse.Namespace) -> int:
    """draw some samples to a PNG file"""
    from .show import show

    if not args.output.lower().endswith((".png", ".pdf", ".svg", ".jpg")):
        raise UsageError(f"{args.output}: give a name that ends in .png, .pdf, .svg or .jpg.")
    plan = recipe(args)
    _refuse_input(args.output, plan)
    dataset = plan.open()
    if outside := [index for index in args.index or () if not 0 <= index < len(dataset)]:
        raise UsageError(f"There is no sample {outside[0]}: the dataset has {len(dataset):,}.")
    show(dataset, args.output, count=args.count, indices=args.index, stretch=args.stretch)
    print(f"Wrote {args.output}")
    return OK


def _index(args: argparse.Namespace) -> int:
    """index HDF5 files ahead of training; under torchrun or srun, each rank takes its share"""
    plan, rank, ranks = recipe(args), 0, 1
    if plan.kind not in ("hdf5", "jag"):
        print("Only HDF5 files have an index. These are ready to read as they are.")
        return OK
    for names in ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), ("RANK", "WORLD_SIZE"):
        if all(os.environ.get(name, "").isdecimal() for name in names):
            rank, ranks = (int(os.environ[name]) for name in names)
    from ..hdf5.lbann.sample_list import is_sample_list

    if plan.configs or is_sample_list(plan.paths):
        count = plan.open().index(rank=rank, world_size=ranks)
    else:  # opening lists each file's samples, which is work to share too
        share = plan.files[rank::ranks]
        count = plan.open(share).index() if share else 0
    print(
        f"Rank {rank} of {ranks}: " * (ranks > 1) + f"Indexed {plural(count, 'sample')} for {plan}"
    )
    return OK


def _bench(args: argparse.Namespace) -> int:
    """time a shuffled DataLoader on your files; FITS images also with astropy"""
    plan = recipe(args)
    datasets = {"sciload": plan.open()}
    plain = set(plan.options) <= {"hdus", "threads"} and not is_url(plan.files[0])
    if plan.kind == "fits" and plain:
        datasets["astropy"] = AstropyDataset(plan.files, plan.options.get("hdus"))
    print(plan)
    bench(datasets, args.batch_size, args.workers or [0], args.seconds)
    return OK


def _demo(args: argparse.Namespace) -> int:
    """train a small model on a synthetic survey, or on your FITS images"""
    from .demo import demo

    demo(args.folder)
    return OK


def _refuse_input(output: str | None, plan: Recipe) -> None:
    if output and os.path.exists(output):
        paths = [plan.paths] if isinstance(plan.paths, str) else plan.paths
        for path in *paths, *plan.configs, str(plan.options.get("catalog", "")), *plan.files:
            if os.path.exists(path) and os.path.samefile(path, output):
                raise UsageError(f"{output} is one of the inputs. Write to another file.")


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
    commands, shared = parser.add_subparsers(metavar="COMMAND"), _dataset_options()

    def command(run: Callable[[argparse.Namespace], int]) -> Any:
        parents, text = [] if run is _demo else [shared], run.__doc__
        sub = commands.add_parser(
            run.__name__[1:], help=text, description=text, parents=parents, **style
        )
        sub.set_defaults(run=run)
        return sub.add_argument

    command(_info)
    add = command(_check)
    add("--good", metavar="FILE", help="list there the largest group of readable, like files")
    add("--ragged", action="store_true", help="let shapes differ")
    add("--all", action="store_true", help="print every error and group, not the first ten")
    add = command(_show)
    add("-o", "--output", default="samples.png", metavar="FILE", help="default: samples.png")
    add("-n", "--count", type=_at_least(1), metavar="N", help="how many samples")
    add("--index", type=int, action="append", metavar="I", help="a sample; may be repeated")
    add("--stretch", choices=["zscale", "asinh", "minmax"], help="default: by format")
    command(_index)
    add = command(_bench)
    add("--batch-size", type=_at_least(1), metavar="N", help="default: 256, or 64 MB if less")
    add("--workers", type=_at_least(0), action="append", metavar="N", help="may be repeated")
    add("--seconds", type=float, default=3, metavar="S", help="for each timing (default: 3)")
    add = command(_demo)
    add("folder", nargs="?", metavar="FOLDER", help="a folder of FITS images of any shapes")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, by default the process's, and return its exit code."""
    parser = _parser()
    args = parser.parse_args(argv)
    if args.version:
        print("sciload", importlib.metadata.version("torch-sciload"))
        return OK
    if "run" not in args:
        parser.print_help(sys.stderr)
        return BAD_USAGE
    if hasattr(sys.stdout, "reconfigure"):  # file names need not be valid text
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = args.run(args)
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # as after `| head`; without this, Python's last flush fails too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BAD_DATA
    except (SciloadError, OSError) as error:
        print(f"sciload: {error}", file=sys.stderr)
        return BAD_USAGE if isinstance(error, UsageError) else BAD_DATA
    except KeyboardInterrupt:
        return INTERRUPTED
