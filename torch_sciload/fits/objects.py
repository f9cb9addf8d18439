"""Reading a batch in which each sample is the bands of one object, or one plane of a cube."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.batch import Batch
from ..core.errors import DataError
from ..core.gather import Gather
from ..core.held import HeldFiles
from ..core.syscalls import Ints
from .grids import WCS_KEYWORD
from .keywords import Keyword
from .layout import MOST_IMAGE_BYTES
from .samples import FileReader
from .stacks import Cut, Group, Layout, Stacks
from .wrapping import unwrapped

_SMALL_BYTES = 1 << 19  # up to this, an extra copy costs less than Python does for a file


class ObjectReader:
    """Reads groups of files whole, or with ``plane_axes``, a plane of so many axes at a time.

    Keywords come from a group's first band.
    """

    def __init__(
        self, stacks: Stacks, keywords: Mapping[str, Keyword], plane_axes: int | None
    ) -> None:
        self._stacks, self._keywords, self._axes = stacks, keywords, plane_axes
        self._bands = bands = stacks.bands
        if plane_axes is not None:
            bands.files = HeldFiles(bands.files, unwrapped)
        self._gather = Gather(bands.files, len(bands.members))
        self.counts = np.ones(len(bands.members), np.int64)  # of each group's samples
        self._bulk = plane_axes is None and not bands.files.remote
        self._small = self._bulk  # as the last sample was
        self._readers: list[FileReader] = []  # for each file of a group
        every = range(bands.members.shape[1])
        for own in [every] if bands.in_hdus else [[band] for band in every]:
            images = {f"{n}\0{k}": hdus[k] for n, hdus in bands.selectors.items() for k in own}
            grids = {
                f"\0{k}": Keyword(bands.first_selectors[k], WCS_KEYWORD, False, True) for k in own
            }
            cards = grids if own[0] else {**grids, **self._in(0)}
            self._readers.append(FileReader(bands.files, images, cards, False))

    def _in(self, band: int) -> dict[str, Keyword]:
        """The keywords, as they are looked up in one band."""
        first = self._bands.first_selectors[band]
        return {
            name: keyword._replace(selector=first) if keyword.in_primary else keyword
            for name, keyword in self._keywords.items()
        }

    def count_planes(self, groups: Ints, skip: bool) -> dict[str, str]:
        """Set `counts`. Returns the files that were skipped, each with its error."""

        def count(group: Group) -> int:
            return math.prod(self._leading(group.number, self._stacks.layout(group)))

        self.counts[groups] = 0
        return self._stacks.survey(groups, count, self.counts.__setitem__, skip)

    def _leading(self, number: int, layout: Layout) -> tuple[int, ...]:
        """The axes that number the planes. Each output has them all, or none."""
        if self._axes is None:
            return ()
        leading = layout.first.shape[: -self._axes]
        for name, stack in layout.stacks.items():
            if stack.shape[: -self._axes] not in (leading, ()):
                raise DataError(
                    f"{self._bands.path(number)}: {name!r} has shape {stack.shape}, but the first "
                    f"output has {layout.first.shape}. Select cubes with the same planes."
                )
        return leading

    def read(self, groups: Ints, planes: Ints, batch: Batch) -> None:
        """Put plane ``planes[k]`` of group ``groups[k]`` at position ``k``."""
        if self._small:
            left = self._read_in_bulk(groups, batch)
        elif self._axes is not None and not self._keywords:
            left = self._gather.read(batch, groups, planes[:, None].copy())
        else:
            left = np.arange(len(groups))
        if len(left):
            self._stacks.each_group(
                groups,
                left,
                lambda group, at: self._read_group(group, planes[at], at, batch),
                batch,
            )

    def _read_group(self, group: Group, planes: Ints, positions: Ints, batch: Batch) -> None:
        layout, nbytes = self._stacks.layout(group), 0
        leading = self._leading(group.number, layout)
        if math.prod(leading) != self.counts[group.number]:
            raise DataError(
                f"{self._bands.path(group.number)}: the number of its planes has changed. Make "
                "the dataset again."
            )
        cuts = {}
        for name, stack in layout.stacks.items():
            shape = stack.shape[-self._axes :] if self._axes else stack.shape
            outer = len(stack.shape) - len(shape)
            nbytes += math.prod(shape) * stack.dtype.itemsize
            if nbytes > MOST_IMAGE_BYTES:
                raise DataError(
                    f"{self._bands.path(group.number)}: a sample takes {nbytes:,} bytes, past the "
                    f"limit of {MOST_IMAGE_BYTES >> 30} GiB. Use FitsCutoutDataset."
                )
            cuts[name] = cut = Cut(shape, (1,) * outer + shape, slice(0, outer))
            places = np.empty((len(planes), outer), np.int64)
            if outer:
                places.T[...] = np.unravel_index(planes, leading)
            self._stacks.read(group, name, stack, cut, places, positions, batch)
        if self._axes is not None and not self._gather.knows(group.number):
            self._gather.learn(group.number, self._stacks.parts(group, layout, cuts))
        self._small = nbytes <= _SMALL_BYTES and self._bulk
        band = layout.first_band
        file = group.files[band]
        assert file is not None
        for name, keyword in self._in(band).items():
            batch.assign(name, positions, [keyword.read(file)] * len(positions))

    def _read_in_bulk(self, groups: Ints, batch: Batch) -> Ints:
        """Read the groups that lack no file, a band at a time. Returns the positions left."""
        members, every = self._bands.members.take(groups, 0).T, np.arange(len(groups))
        chosen = np.flatnonzero(done := members.min(0) >= 0)
        parts = [Batch(len(chosen), batch.threads, skip=True) for _ in self._readers]
        for reader, indices, part in zip(self._readers, members, parts if len(chosen) else []):
            reader.read(indices[chosen], part)
        if not len(chosen) or any(part.errors for part in parts):
            return every

        def bands_of(name: str) -> list[Any]:
            return [parts[k % len(parts)].column(f"{name}\0{k}") for k in range(len(members))]

        checksums, nbytes = np.array(bands_of("")).T, 0
        for k in np.flatnonzero((checksums != checksums[:, :1]).any(1)).tolist():
            done[chosen[k]] = self._stacks.known_to_agree(checksums[k].tolist())
        for name in self._bands.selectors:
            if not _alike(columns := bands_of(name)):
                return every
            block = batch.block(name, (len(columns), *columns[0].shape[1:]), columns[0].dtype)
            if block is None:
                return every
            for band, column in enumerate(columns):
                block[chosen, band] = column
            nbytes += block[0].nbytes
        for name in self._keywords:
            batch.assign(name, chosen, parts[0].column(name))
        self._small = nbytes <= _SMALL_BYTES
        return every[~done]


def _alike(columns: list[Any]) -> bool:
    stacked = all(isinstance(column, np.ndarray) for column in columns)
    return stacked and len({(column.shape, column.dtype) for column in columns}) == 1
