"""Which samples of some JAG bundles to read, and which keys."""

import itertools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ..core.batch import Batch
from ..core.errors import DataError
from .fields import Field
from .files import encode, leaves_file
from .found import Found
from .groups import Groups
from .jag_fill import numbers_of
from .jag_keys import Choice, Key
from .journal import remembered
from .probe import Prober
from .reader import Reader

logger = logging.getLogger("torch_sciload")

SUCCESS = "performance/success"
_STEP = 1024
_MOST_TRIES = 64


def succeeded(groups: Groups, skip: bool) -> Groups:
    """The samples whose flag is 1 or absent. With ``skip``, an unreadable flag is not 1."""
    reader, good = Reader(groups, Prober([Field(SUCCESS, 1)])), np.zeros(len(groups), bool)

    def use(found: Found) -> None:
        good[found.at.indices] = numbers_of(found, range(1), [1])[:, 0] == 1

    with tqdm(desc="Finding failed samples", total=len(groups), unit="sample", delay=2) as bar:
        for start in range(0, len(groups), _STEP):
            indices = np.arange(start, min(start + _STEP, len(groups)))
            reader.each(indices, batch := Batch(len(indices), 1, skip), use)
            for error in batch.errors.values():
                logger.warning("Leaving out a sample whose flag cannot be read: %s", error)
            bar.update(len(indices))
    if not good.any():
        raise DataError(
            f"{groups.files!r}: no sample has {SUCCESS!r} equal to 1. To read them all the same, "
            "pass drop_failed=False."
        )
    if good.all():
        return groups
    logger.info("Left out %d failed samples of %d.", len(good) - good.sum(), len(good))
    return groups.take(np.flatnonzero(good))


def find_keys(groups: Groups, choices: Sequence[Choice], skip: bool) -> dict[str, list[Key]]:
    """Each piece's keys, from the first sample or, with ``skip``, the first that has them."""
    tries = np.union1d(np.arange(min(len(groups), 8)), groups.firsts[:-1][groups.counts > 0])
    errors = []
    for index in itertools.islice(tries.tolist(), _MOST_TRIES if skip else 1):
        try:
            return _keys_of(groups, index, choices)
        except DataError as error:
            errors.append(error)
    raise errors[0]


def _keys_of(groups: Groups, index: int, choices: Sequence[Choice]) -> dict[str, list[Key]]:
    name, where = groups.name(index), groups.origin(index)

    def ask(h5: Any) -> tuple[Any, bool]:
        if (sample := h5.get(path := encode(f"/{name}"))) is None:
            raise DataError(f"{where}: the file has no such sample. List them again.")
        return {it.piece: it.resolve(sample, where) for it in choices}, not leaves_file(h5, path)

    file = int(groups.file_of(index))
    return {
        piece: [Key(key, tuple(paths), tuple(map(tuple, shapes))) for key, paths, shapes in some]
        for piece, some in remembered(groups.files, file, f"keys {name!a} {choices!a}", ask).items()
    }
