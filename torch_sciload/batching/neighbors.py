"""A shuffle that keeps together the samples that share compressed blocks."""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch.distributed as dist
from torch.utils.data import ConcatDataset, Sampler, StackDataset, Subset

from ..core.errors import UsageError
from ..core.syscalls import Ints


class NeighborBatchSampler(Sampler[list[int]]):
    """A ``batch_sampler`` whose batches are runs of neighbours, so that few tiles are decoded.

    Every sample comes once an epoch. Each pass is the next epoch, unless `set_epoch` says which.

    Ranks get equal numbers of batches, from their own files in every epoch; only a file at the
    edge of a shard is shared. Nothing is repeated to even them out, unless ``batch_size`` is 1.

    Args:
        dataset: One of our datasets, or a ``Subset``, sum or ``StackDataset`` of them.
        batch_size: The samples in a batch, on one rank.
        mix: How many runs, from separate places, make a batch. More is slower and better mixed.
        shuffle: False gives the stored order.
        drop_last: Leave out the samples, others in each epoch, that do not fill a batch.
        seed: The same on every rank. With the epoch, it fixes the order.
        num_replicas: The number of shards. By default ``torch.distributed``'s world size, or 1,
            as it is when the sampler is used: the process group may start later.
        rank: This process's shard. By default its rank.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        mix: int = 1,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        if isinstance(dataset, Sampler):  # Lightning rebuilds a batch sampler round its own sampler
            raise UsageError(
                f"dataset is a {type(dataset).__name__}. Give a dataset. With Lightning, pass "
                "Trainer(use_distributed_sampler=False), and predict without this sampler."
            )
        self.batch_size = _whole("batch_size", batch_size, 1)
        self.mix, self.seed = _whole("mix", mix, 1, self.batch_size), _whole("seed", seed, 0)
        self.shuffle, self.drop_last = bool(shuffle), bool(drop_last)
        self._dataset, self._asked = dataset, (num_replicas, rank)
        self.num_replicas = self.rank = 0
        self._take_shard()
        # Each is an epoch and a count of its batches.
        self._started = self._reached = self._upcoming = (0, 0)

    def _take_shard(self) -> None:
        """Find this rank's samples, unless the ranks are as they were."""
        ranks, rank = _ranks(*self._asked)
        if (ranks, rank) == (self.num_replicas, self.rank):
            return
        files, places = _locality(self._dataset)
        self._total = total = len(files)
        if 0 < total < ranks:
            raise UsageError(f"Cannot share {total} samples among {ranks} ranks. Use fewer.")
        if self.shuffle:  # so that no rank gets a single class or field
            files = _renumbered(files, np.random.default_rng(self.seed))
        first, stop = total * rank // ranks, total * (rank + 1) // ranks
        self._indices = np.lexsort((places, files))[first:stop].copy()
        self._files = files[self._indices]
        changes = np.diff([self._files, places[self._indices]], prepend=-1).any(0)
        self._groups = changes.cumsum()  # equal for samples with the same file and place
        self.num_replicas, self.rank = ranks, rank

    @property
    def sampler(self) -> Self:
        """Itself, because this is where Lightning and Accelerate look for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A place that was loaded for that epoch is kept."""
        if epoch != self._upcoming[0]:
            self._upcoming = (_whole("epoch", epoch, 0), 0)
        self._started = self._reached = self._upcoming

    def state_dict(self, consumed: int | None = None) -> dict[str, int]:
        """The place to resume from, good for every rank.

        Args:
            consumed: How many batches of this pass the loop has used. Give it when a plain
                DataLoader has workers, because they draw batches ahead of the loop.
        """
        epoch, batches = self._reached
        if consumed is not None:
            epoch, batches = self._started
            batches += _whole("consumed", consumed, 0, len(self) - batches)
        return {"epoch": epoch, "batches": batches, **self._settings()}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass resume from ``state``, without reading what came before."""
        for name, value in self._settings().items():
            if state.get(name) != value:
                raise UsageError(
                    f"Cannot resume: the state has {name} {state.get(name)}, but this sampler has "
                    f"{value}. Make them agree, or start a new epoch with set_epoch()."
                )
        self._started = self._reached = self._upcoming = (state["epoch"], state["batches"])

    def _settings(self) -> dict[str, int]:
        self._take_shard()
        names = "batch_size", "mix", "shuffle", "drop_last", "seed", "num_replicas"
        return {"samples": self._total, **{name: getattr(self, name) for name in names}}

    def __len__(self) -> int:
        self._take_shard()
        step = self.num_replicas * self.batch_size
        return self._total // step if self.drop_last else -(-self._total // step)

    def __repr__(self) -> str:
        return (
            f"NeighborBatchSampler({len(self):,} batches of {self.batch_size}, mix={self.mix}, "
            f"rank {self.rank} of {self.num_replicas})"
        )

    def __iter__(self) -> Iterator[list[int]]:
        count = len(self)
        epoch, start = self._started = self._reached = self._upcoming
        self._upcoming = (epoch + 1, 0)
        order = self._shuffled(epoch) if self.shuffle and count else self._indices
        if len(order) < count:
            order = np.resize(order, count)
        # A rank that is one sample short may have to save one for its last batch.
        edges = np.minimum(np.arange(count + 1) * self.batch_size, len(order))
        edges[:-1] = np.minimum(edges[:-1], len(order) - 1)
        for k in range(start, count):
            self._reached = (epoch, k + 1)
            yield order[edges[k] : edges[k + 1]].tolist()
        self._reached = self._upcoming

    def _shuffled(self, epoch: int) -> Ints:
        rng = np.random.default_rng([self.seed, epoch, self.rank, 1])
        keys = _renumbered(self._files, rng) * (self._groups[-1] + 1) + self._groups
        order = rng.permutation(len(keys))
        order = order[keys[order].argsort(kind="stable")]
        # Runs start at the edge of a group, and at another in each epoch.
        order = np.roll(order, -keys[order].searchsorted(rng.choice(keys)))
        size = -(-self.batch_size // self.mix)
        runs = order[: len(order) // size * size].reshape(-1, size)
        runs[:] = runs[rng.permutation(len(runs))]
        return self._indices[order]


def _ranks(count: int | None, rank: int | None) -> tuple[int, int]:
    """The number of shards and this process's, as given or from the process group."""
    grouped = dist.is_available() and dist.is_initialized()
    if count is None:
        count = dist.get_world_size() if grouped else 1
        accelerate = sys.modules.get("accelerate.state")
        if count > 1 and accelerate and accelerate.is_initialized():  # or half the data is lost
            raise UsageError(
                "Accelerate shards each loader that it prepares, and so would this sampler. Give "
                "num_replicas=1 if the loader is prepared, and the number of processes if not."
            )
    count = _whole("num_replicas", count, 1)
    if rank is None and (grouped or count == 1):
        rank = dist.get_rank() if count > 1 else 0
    return count, _whole("rank", rank, 0, count - 1)


def _renumbered(files: Ints, rng: np.random.Generator) -> Ints:
    distinct, numbers = np.unique(files, return_inverse=True)
    return rng.permutation(len(distinct))[numbers]


def _locality(dataset: Any) -> tuple[Ints, Ints]:
    """Each sample's file, and its place there. Samples of an unknown dataset have no neighbours."""
    if isinstance(dataset, Subset):
        files, places = _locality(dataset.dataset)
        chosen = np.asarray(dataset.indices, np.int64)
        return files[chosen], places[chosen]
    if isinstance(dataset, ConcatDataset):
        parts = [_locality(part) for part in dataset.datasets]
        bases = np.cumsum([0] + [files.max(initial=-1) + 1 for files, _ in parts])
        numbers = [files + base for (files, _), base in zip(parts, bases)]
        return np.concatenate(numbers), np.concatenate([places for _, places in parts])
    if isinstance(dataset, StackDataset):
        stacked = dataset.datasets
        return _locality(next(iter(stacked.values() if isinstance(stacked, dict) else stacked)))
    if not hasattr(dataset, "_locality"):
        return np.arange(len(dataset)), np.zeros(len(dataset), np.int64)
    files, places = dataset._locality()
    if len(files) != len(dataset):  # a subclass that numbers the samples in its own way
        return _locality(range(len(dataset)))
    return files, places


def _whole(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if not isinstance(value, int | np.integer) or not least <= value <= most:
        allowed = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise UsageError(f"{name} is {value!r}. Give a whole number, {allowed}.")
    return int(value)
