"""Time and memory of JagDataset as the sample count grows. Linux only.

    python -m benchmarks.scale_jag 100000 open first later workers

The set is one full-size bundle of 1,000 samples under many names (hard links). Each name is opened
and indexed on its own, as a distinct bundle would be, but all pixels are in the page cache.
"""

import argparse
import itertools
import multiprocessing
import os
import re
import shutil
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import torch_sciload as sl
from torch_sciload.explore.synthetic_jag import write_bundles

from .harness import once
from .rows_jag import STANDARD

PER_BUNDLE = 1000
STEPS = {
    "open": "open an inclusion list and an exclusion list",
    "first": "an epoch with no index",
    "index": "build the index up front",
    "later": "an epoch of a later run",
    "workers": "the same on two workers",
}


def write(folder: Path, samples: int) -> None:
    (bundle,) = once(folder.parent / "one", lambda f: write_bundles(f, 1, PER_BUNDLE)).glob(
        "*.hdf5"
    )
    names = " ".join(sl.JagDataset(bundle).groups.names(0))
    files = [f"{number}.hdf5" for number in range(samples // PER_BUNDLE)]
    for file in files:
        os.link(bundle, folder / file)
    for form, tail in ("INCLUSION", names), ("EXCLUSION", ""):
        lines = [f"CONDUIT_HDF5_{form}", f"{samples} 0 {len(files)}", str(folder)]
        lines += [f"{file} {PER_BUNDLE} 0 {tail}" for file in files]
        (folder / form).write_text("\n".join(lines))


def megabytes() -> float:
    """The memory of this process and its workers, with shared pages counted once."""
    pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
    text = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", text))) / 1000


def run(step: str, listed: Path, cache: Path, most: int | None) -> None:
    if step in ("first", "index"):
        shutil.rmtree(cache, ignore_errors=True)
    before, start = megabytes(), time.perf_counter()
    dataset = sl.JagDataset(listed, threads=1, **STANDARD)
    count = len(dataset)
    if step == "index":
        dataset.index()
    elif step != "open":
        workers = {"num_workers": 2, "persistent_workers": True} if step == "workers" else {}
        loader = DataLoader(dataset, 64, shuffle=True, **workers)
        batches = itertools.islice(loader, most and most // 64)
        count = sum(len(batch["inputs"]) for batch in batches)
    seconds, grown = time.perf_counter() - start, megabytes() - before
    on_disk = sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()) / 1e6
    name = f"{step} ({listed.name.lower()})"
    print(f"| {name} | {count:,} | {seconds:.2f} | {grown:,.0f} | {on_disk:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale_jag", description=__doc__)
    parser.add_argument("samples", type=int)
    parser.add_argument("steps", nargs="+", choices=STEPS, help=str(STEPS))
    parser.add_argument("--most", type=int, help="end each epoch after this many samples")
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir(), "sciload-scale"))
    options = parser.parse_args()
    folder = options.data / str(options.samples)
    os.environ["SCILOAD_CACHE_DIR"] = str(cache := folder / "cache")
    once(folder, lambda path: write(path, options.samples))
    torch.set_num_threads(1)
    sl.JagDataset(folder / "INCLUSION", **STANDARD)[0]  # loads the kernels
    print(
        "| Step | Samples | Seconds | Memory added, MB | Index on disk, MB |\n" + "|---" * 5 + "|"
    )
    for step in options.steps:
        for form in ["INCLUSION", "EXCLUSION"][: 1 + (step == "open")]:
            arguments = step, folder / form, cache, options.most
            process = multiprocessing.get_context("fork").Process(target=run, args=arguments)
            process.start()
            process.join()


if __name__ == "__main__":
    main()
