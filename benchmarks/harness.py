"""Times ours beside its peers in one run, after checking that all give the same values.

A ``rows_*.py`` file declares rows. A row makes its data in the folder that it is given (kept
between runs, so see `once`) and returns a `Race`:

    @row("fits", "64x64 float32, a file each", target=4)
    def stamps(folder):
        ...
        return Race(epoch(sl.FitsDataset(folder, threads=1), 256), {"astropy": epoch(peer, 256)})

A contender is a function that does one round of work and yields its results, batch by batch. Every
contender of a row yields the same values in the same order, on every call.

    python -m benchmarks [WORD ...]    rows whose "area: name" matches any WORD, a regex
    python -m benchmarks --check ...   make the data and compare the values, but time nothing
"""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler

import torch_sciload as sl

Contender = Callable[[], Iterable[Any]]


@dataclass
class Race:
    ours: Contender
    peers: dict[str, Contender]
    limit: Contender | None = None  # a bare read or codec: timed, not compared
    samples: int | None = None  # a round's samples, if not the total length of its batches
    tolerance: float | None = 0  # largest difference allowed; None for random results
    before: Callable[[], None] = lambda: None  # called, untimed, before every round


@dataclass
class Row:
    area: str
    name: str
    make: Callable[[Path], Race]
    target: float = 1  # times the fastest peer
    wall: bool = False  # wall clock on all cores, rather than CPU time on one thread
    loading: bool = True  # counts toward the geometric mean of the loading rows
    cuda: bool = False


@dataclass
class Result:
    row: Row
    ours: float  # samples a second
    limit: float | None
    peers: dict[str, float] = field(default_factory=dict)
    unfit: dict[str, str] = field(default_factory=dict)  # peers that fail or disagree, and how

    @property
    def ratio(self) -> float:
        return self.ours / max(self.peers.values())


ROWS: list[Row] = []


def row(area: str, name: str, **options: Any) -> Callable[[Any], Any]:
    def declare(make: Callable[[Path], Race]) -> Any:
        ROWS.append(Row(area, name, make, **options))
        return make

    return declare


def once(folder: Path, write: Callable[[Path], object]) -> Path:
    """Call ``write(folder)`` unless an earlier run did. Rows may share ``folder.parent / name``."""
    if not (folder / ".done").exists():
        folder.mkdir(parents=True, exist_ok=True)
        write(folder)
        (folder / ".done").touch()
    return folder


def evict(paths: Iterable[str | Path]) -> None:
    """Drop files from the page cache."""
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def epoch(dataset: Any, batch_size: int, **options: Any) -> Contender:
    """An epoch of a stock shuffled DataLoader, in the same order for every dataset."""
    generator = torch.Generator()
    sampler = RandomSampler(dataset, generator=generator)  # what shuffle=True makes
    loader = DataLoader(dataset, batch_size, sampler=sampler, **options)

    def contender() -> Iterable[Any]:
        generator.manual_seed(0)
        return loader

    return contender


def _arrays(result: Any) -> list[np.ndarray]:
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, list | tuple | sl.RaggedBatch):
        return [array for part in result for array in _arrays(part)]
    return [result.cpu().numpy() if isinstance(result, torch.Tensor) else np.asarray(result)]


def _compare(race: Race, peer: Contender) -> None:
    for ours, theirs in zip(race.ours(), peer(), strict=True):
        if race.tolerance is not None:
            for a, b in zip(_arrays(ours), _arrays(theirs), strict=True):
                if not np.array_equal(a, b):
                    np.testing.assert_allclose(b, a, rtol=0, atol=race.tolerance)


def _seconds(row: Row, race: Race, contender: Contender) -> float:
    clock = time.perf_counter if row.wall or row.cuda else time.process_time
    race.before()
    start = clock()
    for _ in contender():
        pass
    if row.cuda:
        torch.cuda.synchronize()
    return clock() - start


def measure(
    row: Row, folder: Path, rounds: int, cores: int, without: Iterable[str] = (), seconds: float = 1
) -> Result:
    """Check a row, then take each contender's best of ``rounds`` rounds, run in turn.

    Quick contenders go on for more rounds, until they have used ``seconds / 4``; a peer that takes
    more than ``seconds`` and four times the best peer's time runs once.
    """
    torch.set_num_threads(cores if row.wall else 1)
    race = row.make(folder)
    race.peers = {name: peer for name, peer in race.peers.items() if name not in without}
    samples = race.samples or sum(len(_arrays(batch)[0]) for batch in race.ours())
    contenders, unfit = {"ours": race.ours}, {}
    for name, peer in race.peers.items():
        try:
            _compare(race, peer)
            contenders[name] = peer
        except Exception as error:  # a peer may fail in any way, and the table reports it
            unfit[name] = f"{type(error).__name__}: {' '.join(str(error).split())[:150]}"
    if len(contenders) == 1:
        raise RuntimeError(f"No peer agrees with ours on {row.name!r}: {unfit}")
    if race.limit:
        contenders["limit"] = race.limit
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds * 5):
        best_peer = min(min(times[name], default=0) for name in times if name in race.peers)
        for name, taken in times.items():
            hopeless = name in race.peers and min(taken, default=0) > max(seconds, 4 * best_peer)
            if not hopeless and (turn < rounds or sum(taken) < seconds / 4):
                taken.append(_seconds(row, race, contenders[name]))
    rates = {name: samples / min(taken, default=np.nan) for name, taken in times.items()}
    return Result(row, rates.pop("ours"), rates.pop("limit", None), rates, unfit)
