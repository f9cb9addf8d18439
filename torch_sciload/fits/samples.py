"""Reading a batch in which each sample is one file's images and keywords."""

import math
import os
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core import buffers, threads
from ..core.batch import Batch
from ..core.boxes import Boxes
from ..core.errors import DataError
from ..core.files import FileList
from ..core.jit import prepare_wanted
from ..core.shared import Writable
from ..core.source import Stamp, VirtualSource, address
from ..core.syscalls import Ints
from . import bulk
from .cards import value_at
from .hdus import FitsFile
from .keywords import Keyword, as_output
from .layout import MOST_IMAGE_BYTES, numpy_dtype
from .pixels import Image
from .selectors import Selector, encoded, keyword_codes, when_tiled

_OPEN_COST = 1 << 16  # as many bytes could be copied in the time that it takes to open a file
_SHARED_BYTES = 1 << 21  # an image this large is worth dividing among threads
_MOST_SPARE_BYTES = 32 << 20  # set aside for an output, beyond what its last batch took
_MOST_NOTES = 1 << 20
_CLOCK_TICK_NS = 3 * 10**9  # a file changed since then might change again and keep its date
_MOST_KEPT_OUTPUTS = 16_384  # of remote files; an image takes 2 kB

Form = tuple[tuple[int, ...], np.dtype[Any]]


class _Bet(NamedTuple):
    """What an output is likely to be in the next batch, going by the last."""

    form: Form | None = None  # which all its samples had
    nbytes: int = 0  # of a sample, on average
    codes: tuple[int, ...] = ()  # the form as a slot has it, if it is likely to come again


_ANY_FORM = (0,) * (2 + bulk.MOST_AXES)
_NO_ROOMS = np.empty((0, 2 + len(_ANY_FORM)), np.int64)


class FileReader(Writable):
    """Reads whole images: by `bulk` into room set aside on a bet, and what that leaves singly."""

    def __init__(
        self,
        files: FileList,
        images: Mapping[str, Selector],
        keywords: Mapping[str, Keyword],
        channel_axis: bool,
    ) -> None:
        self._files, self._images, self._keywords = files, images, keywords
        self._channel_axis, self._names = channel_axis, [*images, *keywords]
        self._requests = requests = np.zeros(len(self._names), bulk.REQUEST)
        selectors = [*images.values(), *(keyword.selector for keyword in keywords.values())]
        requests[["index", "name", "version"]] = list(map(encoded, selectors))
        requests["channel_axis"] = channel_axis
        for request, keyword in zip(requests[len(images) :], keywords.values()):
            request["word"], request["long_name"] = keyword_codes(keyword.keyword)
            request["tiled_word"] = keyword_codes(when_tiled(keyword.keyword))[0]
            request["what"] = bulk.INTEGER if keyword.integer else bulk.FLOAT
            request["in_primary"] = keyword.in_primary
        noted = min(len(files), _MOST_NOTES // len(requests))
        self._notes = np.zeros((noted, len(requests)), bulk.NOTE)
        self._bets, self._nbytes, self._last_size = [_Bet()] * len(images), 0, 0
        self._kept: dict[int, tuple[Stamp, list[Image], list[Any]]] = {}

    def read(self, indices: Ints, batch: Batch) -> None:
        """Put the outputs of file ``indices[k]`` at position ``k``."""
        if self._files.remote or (batch.size < batch.threads and self._large(indices[0])):
            batch.each(lambda k: self._read_one(int(indices[k]), k, batch))
        elif self._read_in_bulk(indices, batch):
            return
        self._bets = bets = [
            self._next_bet(batch.column(name), bet) for name, bet in zip(self._images, self._bets)
        ]
        self._nbytes, self._last_size = sum(bet.nbytes for bet in bets), batch.size

    def _large(self, index: int) -> bool:
        """Whether threads should share each image, as only `Image.read` lets them."""
        try:
            return (self._nbytes or os.path.getsize(self._files.location(index))) >= _SHARED_BYTES
        except OSError:
            return False

    def _next_bet(self, column: Any, last: _Bet) -> _Bet:
        arrays = [column[0]] if isinstance(column, np.ndarray) else column
        if not (arrays := [array for array in arrays if array is not None]):
            return last
        shape, dtype = form = arrays[0].shape, arrays[0].dtype
        if any(array.shape != shape or array.dtype != dtype for array in arrays):
            return _Bet(None, sum(array.nbytes for array in arrays) // len(arrays))
        if (len(column) == 1 and last.nbytes and form != last.form) or len(shape) > bulk.MOST_AXES:
            return _Bet(form, arrays[0].nbytes)
        codes = ord(dtype.kind) << 4 | dtype.itemsize, len(shape), *shape, *_ANY_FORM
        return _Bet(form, arrays[0].nbytes, codes[: len(_ANY_FORM)])

    def _read_in_bulk(self, indices: Ints, batch: Batch) -> bool:
        """Returns whether all went as the bets said."""
        bets = self._bets
        if batch.size > self._last_size and batch.size * self._nbytes > _MOST_SPARE_BYTES:
            bets = [_Bet()] * len(bets)  # that may have been one huge sample among small ones
        columns, rooms = self._set_aside(bets, batch.size)
        slots = np.empty((batch.size, len(rooms)), bulk.SLOT)
        worst = self._serve(indices, rooms, slots, self._nbytes, batch)
        if worst > bulk.CARD or (worst == bulk.CARD and self._put_keywords(slots, columns, batch)):
            self._finish(indices, slots, bets, columns, batch)
            return False
        won = True
        for r, name in enumerate(self._names if worst == bulk.DONE else self._images):
            if r < len(bets) and not bets[r].codes:
                views, won = _views(columns[r], slots[:, r]), False
                columns[r] = views if len(views) > 1 else views[0][None]
            batch.adopt(name, columns[r])
        return won

    def _set_aside(self, bets: list[_Bet], size: int) -> tuple[list[Any], Ints]:
        """An array for each output, and those as the rooms of `bulk.read_files`."""
        columns, rooms = [], []
        for form, nbytes, codes in bets:
            if form and codes:
                columns.append(buffers.empty((size, *form[0]), form[1]))
            else:
                spare = min((size + 2) * nbytes, _MOST_SPARE_BYTES)
                nbytes = (nbytes + spare // size + 63) & -64
                columns.append(buffers.empty((size * nbytes,), np.uint8))
            rooms.append((address(columns[-1]), nbytes, *(codes or _ANY_FORM)))
        for keyword in self._keywords.values():
            columns.append(np.empty(size, np.int64 if keyword.integer else np.float64))
            rooms.append((address(columns[-1]), 8, *_ANY_FORM))
        return columns, np.array(rooms)

    def _serve(
        self, indices: Ints, rooms: Ints, slots: bulk.Records, nbytes: int, batch: Batch
    ) -> int:
        """Run `bulk.read_files`, and again if it lacked a decoder. Returns as that does."""
        settled, states = time.time_ns() - _CLOCK_TICK_NS, []
        given = self._files.names, self._files.starts, self._notes, settled, self._requests

        def read(part: slice) -> None:
            states.append(bulk.read_files(*given, indices[part], rooms, slots[part], part.start))

        if batch.threads == 1 or len(indices) == 1:
            worst = bulk.read_files(*given, indices, rooms, slots, 0)
        else:
            cost = len(indices) * (nbytes + _OPEN_COST)
            threads.run(read, threads.split(len(indices), cost, batch.threads), batch.threads)
            worst = max(states)
        if worst == bulk.UNREAD and len(rooms) and prepare_wanted():  # a slot may have a new form
            return self._serve(indices, rooms, slots, nbytes, batch)
        return worst

    def _put_keywords(self, slots: bulk.Records, columns: list[Any], batch: Batch) -> list[int]:
        """Returns the positions that have a bad card."""
        states, failed = slots["state"].T.tolist(), []
        for r, (name, keyword) in enumerate(self._keywords.items(), len(self._images)):
            batch.discard(name)
            if bulk.DONE in states[r]:
                batch.adopt(name, columns[r])
            if bulk.CARD in states[r]:
                cards, places = slots["card"][:, r], slots["place"][:, r].tolist()
                for k in (k for k, state in enumerate(states[r]) if state == bulk.CARD):
                    try:
                        batch.put(name, k, as_output(value_at(cards[k], places[k]), keyword, ""))
                    except DataError:
                        failed.append(k)
        return failed

    def _finish(
        self, indices: Ints, slots: bulk.Records, bets: list[_Bet], columns: list[Any], batch: Batch
    ) -> None:
        """Keep the samples that were read, retry those that did not fit, and go on singly."""
        states = slots["state"]
        placed = states.max(1) <= bulk.CARD
        for name, bet, column in zip(self._images, bets, columns):
            if bet.codes and placed.any():
                batch.adopt(name, column)
        if len(again := np.flatnonzero(states.max(1) == bulk.MISFIT)):
            slots[again] = self._retry(indices[again], slots[again], again, batch)
        done = states.max(1) <= bulk.CARD
        done[self._put_keywords(slots, columns, batch)] = False
        rest = np.flatnonzero(~done).tolist()
        batch.each(lambda k: self._read_one(int(indices[k]), k, batch), rest)
        placed = np.flatnonzero(placed & done)
        for r, (name, bet) in enumerate(zip(self._images, bets)):
            if not bet.codes and len(placed):
                arrays = list(batch.column(name))
                for k, view in zip(placed.tolist(), _views(columns[r], slots[placed, r])):
                    arrays[k] = view
                batch.discard(name)
                batch.adopt(name, arrays)

    def _retry(
        self, indices: Ints, slots: bulk.Records, positions: Ints, batch: Batch
    ) -> bulk.Records:
        """Read the samples that did not fit again, now that their forms are known."""
        nbytes = 0
        for name, column in zip(self._images, slots.T):
            forms = zip(positions.tolist(), _forms(column))
            rooms = [batch.slot(name, position, *form) for position, form in forms]
            column["address"] = list(map(address, rooms))
            nbytes += sum(room.nbytes for room in rooms) // len(rooms)
        self._serve(indices, _NO_ROOMS, slots, nbytes, batch)
        return slots

    def _read_one(self, index: int, position: int, batch: Batch) -> None:
        with FitsFile(self._files, index) as file:
            images, values = self._headers(index, file)
            for name, image in zip(self._images, images):
                if (nbytes := math.prod(image.shape) * image.dtype.itemsize) > MOST_IMAGE_BYTES:
                    raise DataError(
                        f"{image.where}: the image takes {nbytes:,} bytes, past the limit of "
                        f"{MOST_IMAGE_BYTES >> 30} GiB for a sample. Use FitsCutoutDataset."
                    )
                added = (1,) * (self._channel_axis and len(image.shape) == 2)
                slot = batch.slot(name, position, added + image.shape, image.dtype)
                image.read(file.source, Boxes.whole(image.shape, address(slot)), batch.threads)
            for name, value in zip(self._keywords, values):
                batch.put(name, position, value)

    def _headers(self, index: int, file: FitsFile) -> tuple[list[Image], list[Any]]:
        """What a file's headers say. It is kept if they are remote, since each is a round trip."""
        stamp, kept = file.source.stamp, self._kept.get(index)
        if kept and kept[0] == stamp:
            return kept[1:]
        images = [Image(file.image(selector)) for selector in self._images.values()]
        values = [keyword.read(file) for keyword in self._keywords.values()]
        room = kept or len(self._kept) * len(self._names) < _MOST_KEPT_OUTPUTS
        if room and isinstance(file.source, VirtualSource) and stamp[1]:  # 0 if it has no version
            self._kept[index] = stamp, images, values
        return images, values


def _forms(slots: bulk.Records) -> list[Form]:
    return [(tuple(form[2 : 2 + form[1]]), numpy_dtype(form[0])) for form in slots["form"].tolist()]


def _views(room: NDArray[np.uint8], slots: bulk.Records) -> list[Any]:
    start, places = address(room), zip(_forms(slots), slots["address"].tolist())
    return [np.ndarray(shape, dtype, room, at - start) for (shape, dtype), at in places]
