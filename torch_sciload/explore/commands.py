"""What each ``sciload`` command does. Each returns its exit code."""

import argparse
import logging
import os
from pathlib import Path

from ..core.errors import UsageError
from ..core.files import is_url
from .card import aligned
from .cli import BAD_DATA, OK, UNLIKE
from .opening import Recipe, recipe
from .scanning import plural

_MOST_LISTED = 70


def info(args: argparse.Namespace) -> int:
    """Describe some files, and the dataset that they make."""
    plan = recipe(args)
    file, entries = plan.listed
    rows = [(e.name, e.kind, str(e.shape or ""), e.detail[:200]) for e in entries[:_MOST_LISTED]]
    if rows:
        more = ["..."] * (len(entries) > len(rows))
        print("\n  ".join([f"{file}:", *aligned(rows), *more]), end="\n\n", flush=True)
    dataset = plan.open()
    if len(dataset):
        dataset[0]  # a repr would hide the failure from the exit code
    print(plan, dataset, sep="\n")
    return OK


def check(args: argparse.Namespace) -> int:
    """Read every sample, and report failures and differing shapes or dtypes."""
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


def show(args: argparse.Namespace) -> int:
    """Draw some samples to a PNG file."""
    from .show import show as draw

    if not args.output.lower().endswith((".png", ".pdf", ".svg", ".jpg")):
        raise UsageError(f"{args.output}: give a name that ends in .png, .pdf, .svg or .jpg.")
    plan = recipe(args)
    _refuse_input(args.output, plan)
    dataset = plan.open(on_error="skip")  # which logs each bad file
    if outside := [index for index in args.index or () if not 0 <= index < len(dataset)]:
        raise UsageError(f"There is no sample {outside[0]}: the dataset has {len(dataset):,}.")
    draw(dataset, args.output, count=args.count, indices=args.index, stretch=args.stretch)
    print(f"Wrote {args.output}")
    return BAD_DATA if dataset.skipped or dataset.skipped_files else OK


def index(args: argparse.Namespace) -> int:
    """Index HDF5 files ahead of training; under torchrun or srun, each rank takes its share."""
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


def bench(args: argparse.Namespace) -> int:
    """Time a shuffled DataLoader on your files; FITS images also with astropy."""
    from .bench import AstropyDataset, compare

    plan = recipe(args)
    datasets = {"sciload": plan.open()}
    plain = set(plan.options) <= {"hdus", "threads"} and not is_url(plan.files[0])
    if plan.kind == "fits" and plain:
        datasets["astropy"] = AstropyDataset(plan.files, plan.options.get("hdus"))
    print(plan)
    compare(datasets, args.batch_size, args.workers or [0], args.seconds)
    return OK


def demo(args: argparse.Namespace) -> int:
    """Train a small model on a synthetic survey, or on your FITS images."""
    from .demo import demo as train

    train(args.folder)
    return OK


def _refuse_input(output: str | None, plan: Recipe) -> None:
    if output and os.path.exists(output):
        paths = [plan.paths] if isinstance(plan.paths, str) else plan.paths
        for path in *paths, *plan.configs, str(plan.options.get("catalog", "")), *plan.files:
            if os.path.exists(path) and os.path.samefile(path, output):
                raise UsageError(f"{output} is one of the inputs. Write to another file.")
