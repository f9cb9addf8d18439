"""Which samples of some JAG bundles to read, and which keys."""

import hashlib
import itertools
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ..core.batch import Batch
from ..core.errors import DataError
from ..core.source import Source
from .fields import Field
from .files import encode, leaves_file, open_hdf5
from .found import Found
from .groups import Groups
from .jag_fill import numbers_of
from .jag_keys import Choice, Key
from .journal import remembered
from .probe import Prober
from .reader import Reader

logger = logging.getLogger("torch_sciload")

SUCCESS = "performance/success"
_MOST_TRIES = 64


def succeeded(groups: Groups, skip: bool) -> Groups:
    """The samples whose flag is 1 or absent. With ``skip``, an unreadable flag is not 1."""
    reader, good = Reader(groups, Prober([Field(SUCCESS, 1)])), np.ones(len(groups), bool)
    files = np.flatnonzero(groups.counts).tolist()
    for file in tqdm(files, "Finding failed samples", unit="file", delay=2):
        names = hashlib.blake2b(encode("\0".join(groups.names(file)))).hexdigest()
        places = remembered(
            groups.files, file, f"failed {names}", partial(_failed, reader, file, skip)
        )
        good[groups.firsts[file] + np.array(places, np.int64)] = False
    if not good.any():
        raise DataError(
            f"{groups.files!r}: no sample has {SUCCESS!r} equal to 1. To read them all the same, "
            "pass drop_failed=False."
        )
    if good.all():
        return groups
    logger.info("Left out %d failed samples of %d.", len(good) - good.sum(), len(good))
    return groups.take(np.flatnonzero(good))


def _failed(reader: Reader, file: int, skip: bool, _: Source) -> tuple[list[int], bool]:
    """The places of a file's failed samples, and whether they will stay so while it does."""
    indices = np.arange(*reader.groups.firsts[file : file + 2])
    good, batch = np.zeros(len(indices), bool), Batch(len(indices), 1, skip)

    def use(found: Found) -> None:
        good[found.at.positions] = numbers_of(found, range(1), [1])[:, 0] == 1

    reader.each(indices, batch, use)
    for error in batch.errors.values():
        logger.warning("Leaving out a sample whose flag cannot be read: %s", error)
    elsewhere = any(it.kinds[0].storage == "h5py" for it in reader.index.layouts.values())
    lasting = not (batch.errors or elsewhere or reader.index.memory.passing)
    reader.index.forget()
    return np.flatnonzero(~good).tolist(), lasting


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

    def ask(source: Source) -> tuple[Any, bool]:
        with open_hdf5(source) as h5:
            if (sample := h5.get(path := encode(f"/{name}"))) is None:
                raise DataError(f"{where}: the file has no such sample. List them again.")
            keys = {choice.piece: choice.resolve(sample, where) for choice in choices}
            return keys, not leaves_file(h5, path)

    file = int(groups.file_of(index))
    return {
        piece: [Key(key, tuple(paths), tuple(map(tuple, shapes))) for key, paths, shapes in some]
        for piece, some in remembered(groups.files, file, f"keys {name!a} {choices!a}", ask).items()
    }
