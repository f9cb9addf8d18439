"""Runs the rows and prints the table."""

import argparse
import importlib
import os
import re
import statistics
import tempfile
import warnings
from pathlib import Path

import torch

from .harness import ROWS, Result, measure

HEAD = "| Work | Ours | Fastest peer | Ratio | Target | Limit | Other peers |\n" + "|---" * 7 + "|"


def rate(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}" if value < 1000 else f"{float(f'{value:.3g}'):,.0f}"


def line(result: Result) -> str:
    ranked = sorted(result.peers.items(), key=lambda item: -item[1])
    peers = [f"{name} {rate(value)}" for name, value in ranked]
    peers += [f"{name} fails or differs" for name in result.unfit]
    missed = " (missed)" if result.ratio < result.row.target else ""
    cells = [
        f"{result.row.area}: {result.row.name}",
        rate(result.ours),
        peers[0],
        f"**{result.ratio:.2f}x**",
        f"{result.row.target:g}x{missed}",
        rate(result.limit) if result.limit else "",
        ", ".join(peers[1:]),
    ]
    return "| " + " | ".join(cells) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("words", nargs="*", help='run the rows whose "area: name" matches one')
    parser.add_argument("--check", action="store_true", help="compare values; time nothing")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir(), "sciload-bench"))
    parser.add_argument("--without", nargs="+", default=[], help="leave out these peers")
    options = parser.parse_args()
    os.environ["SCILOAD_CACHE_DIR"] = str(options.data / "cache")
    os.environ.setdefault("DALI_RESTRICT_PINNED_MEM", "1")  # lets DALI run without a GPU
    warnings.simplefilter("ignore")
    for path in sorted(Path(__file__).parent.glob("rows_*.py")):
        importlib.import_module(f".{path.stem}", __package__)

    cores, loading = torch.get_num_threads(), []
    print(HEAD)
    for row in ROWS:
        title = f"{row.area}: {row.name}"
        wanted = any(re.search(word, title) for word in options.words or [""])
        if not wanted or (row.cuda and not torch.cuda.is_available()):
            continue
        folder = options.data / row.area / "".join(c if c.isalnum() else "_" for c in row.name)
        folder.mkdir(parents=True, exist_ok=True)
        rounds = 0 if options.check else options.rounds
        result = measure(row, folder, rounds, cores, options.without)
        agreed = f"{title}: agrees with {list(result.peers)}; not with {result.unfit}"
        print(agreed if options.check else line(result), flush=True)
        loading += [result.ratio] * row.loading
    if loading and not options.check:
        mean = statistics.geometric_mean(loading)
        print(f"\nGeometric mean over {len(loading)} loading rows: {mean:.2f}x")


if __name__ == "__main__":
    main()
