"""Reading a batch in which each sample is one file's images and keywords."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core import threads
from ..core.batch import Batch
from ..core.boxes import Boxes
from ..core.errors import DataError
from ..core.files import FileList
from ..core.jit import prepare_wanted
from ..core.source import address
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

Form = tuple[tuple[int, ...], np.dtype[Any]]


class FileReader:
    """Reads whole images, betting that a batch has the shapes and dtypes of the one before it."""

    def __init__(
        self,
        files: FileList,
        images: Mapping[str, Selector],
        keywords: Mapping[str, Keyword],
        channel_axis: bool,
    ) -> None:
        self._files, self._images, self._keywords = files, images, keywords
        self._channel_axis, self._names = channel_axis, [*images, *keywords]
        plan = np.zeros(len(self._names), bulk.REQUEST)
        selectors = [*images.values(), *(keyword.selector for keyword in keywords.values())]
        plan[["index", "name", "version"]] = list(map(encoded, selectors))
        for request, keyword in zip(plan[len(images) :], keywords.values()):
            request["word"], request["long_name"] = keyword_codes(keyword.keyword)
            request["tiled_word"] = keyword_codes(when_tiled(keyword.keyword))[0]
            request["what"] = bulk.INTEGER if keyword.integer else bulk.FLOAT
            request["in_primary"], request["stride"] = keyword.in_primary, 8
        self._blank_plan = plan
        self._bet: tuple[bulk.Requests, list[Form], int] = plan, [], 0

    def read(self, indices: Ints, batch: Batch) -> None:
        """Put the outputs of file ``indices[k]`` at position ``k``."""
        plan, forms, nbytes = self._bet
        if self._worth_dividing(batch.size, nbytes, batch):
            return batch.each(lambda k: self._read_one(int(indices[k]), k, batch))
        plan = plan.copy()
        addresses, numbers = plan["address"], []
        for r, (name, (shape, dtype)) in enumerate(zip(self._names, forms)):
            if (block := batch.block(name, shape, dtype)) is None:
                plan["dtype"][r] = 0
            else:
                addresses[r] = address(block)
        for r, keyword in enumerate(self._keywords.values(), len(self._images)):
            numbers.append(np.empty(batch.size, np.int64 if keyword.integer else np.float64))
            addresses[r] = address(numbers[-1])
        slots = np.empty((batch.size, len(plan)), bulk.REQUEST)
        if not self._serve(indices, plan, slots, nbytes, batch.threads):
            for name, column in zip(self._keywords, numbers):
                batch.adopt(name, column)
        elif prepare_wanted():
            self.read(indices, batch)
        else:
            self._finish(indices, slots, numbers, batch)

    def _serve(
        self, indices: Ints, plan: bulk.Requests, slots: bulk.Requests, nbytes: int, count: int
    ) -> int:
        names, starts = self._files.names, self._files.starts
        if count == 1 or len(indices) == 1:
            return bulk.read_files(names, starts, indices, plan, slots, 0)
        unfinished = []

        def read(part: slice) -> None:
            unfinished.append(
                bulk.read_files(names, starts, indices[part], plan, slots[part], part.start)
            )

        cost = len(indices) * (nbytes + _OPEN_COST)
        threads.run(read, threads.split(len(indices), cost, count), count)
        return sum(unfinished)

    @staticmethod
    def _worth_dividing(count: int, nbytes: int, batch: Batch) -> bool:
        """Whether threads should share each image, as only the general path lets them."""
        return count < batch.threads and nbytes >= _SHARED_BYTES

    def _finish(
        self, indices: Ints, slots: bulk.Requests, numbers: list[Any], batch: Batch
    ) -> None:
        """Deal with the slots that are not done. What is left after that takes the general path."""
        states = slots["state"]
        readable = (states < bulk.UNREAD).all(1)
        if len(again := np.flatnonzero(readable & (states == bulk.MISFIT).any(1))):
            slots[again] = self._retry(indices, slots[again], again, readable.sum(), batch)
        done = ((states == bulk.DONE) | (states == bulk.CARD)).all(1)
        if not done.any():
            for name in self._names:
                batch.discard(name)
        for r, (name, keyword) in enumerate(self._keywords.items(), len(self._images)):
            if len(plain := np.flatnonzero(done & (states[:, r] == bulk.DONE))):
                batch.assign(name, plain, numbers[r - len(self._images)][plain])
            cards, places = slots["card"][:, r], slots["ndim"][:, r].tolist()
            for k in np.flatnonzero(done & (states[:, r] == bulk.CARD)).tolist():
                try:
                    batch.put(name, k, as_output(value_at(cards[k], places[k]), keyword, ""))
                except DataError:
                    done[k] = False
        rest = np.flatnonzero(~done).tolist()
        batch.each(lambda k: self._read_one(int(indices[k]), k, batch), rest)

    def _retry(
        self, indices: Ints, slots: bulk.Requests, positions: Ints, readable: int, batch: Batch
    ) -> bulk.Requests:
        """Read the samples that lost the bet again, now that their shapes are known."""
        all_lost, nbytes, forms = len(positions) == readable, 0, []
        for name, column in zip(self._images, slots.T):
            if all_lost:
                batch.discard(name)
            found = zip(*(column[field].tolist() for field in ("shape", "ndim", "dtype")))
            own = [(self._sample_shape(shape[:n]), numpy_dtype(code)) for shape, n, code in found]
            rooms = [batch.slot(name, k, *form) for k, form in zip(positions.tolist(), own)]
            column["address"] = list(map(address, rooms))
            nbytes += sum(room.nbytes for room in rooms) // len(rooms)
            forms += own[:1] if own[0] == own[-1] else []
        if all_lost:
            self._place_bet(slots[0], forms if len(forms) == len(self._images) else [], nbytes)
        if not self._worth_dividing(len(positions), nbytes, batch):
            self._serve(indices[positions], slots[0, :0], slots, nbytes, batch.threads)
        return slots

    def _sample_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (1, *shape) if self._channel_axis and len(shape) == 2 else tuple(shape)

    def _place_bet(self, slots: bulk.Requests, forms: list[Form], nbytes: int) -> None:
        plan = self._blank_plan.copy()
        for request, slot, (shape, dtype) in zip(plan, slots, forms):
            for field in "dtype", "ndim", "shape":
                request[field] = slot[field]
            request["stride"] = math.prod(shape) * dtype.itemsize
        self._bet = plan, forms, nbytes

    def _read_one(self, index: int, position: int, batch: Batch) -> None:
        total = 0
        with FitsFile(self._files, index) as file:
            for name, selector in self._images.items():
                image = Image(file.image(selector))
                if (nbytes := math.prod(image.shape) * image.dtype.itemsize) > MOST_IMAGE_BYTES:
                    raise DataError(
                        f"{image.where}: the image takes {nbytes:,} bytes, past the limit of "
                        f"{MOST_IMAGE_BYTES >> 30} GiB for a sample. Use FitsCutoutDataset."
                    )
                slot = batch.slot(name, position, self._sample_shape(image.shape), image.dtype)
                image.read(file.source, Boxes.whole(image.shape, address(slot)), batch.threads)
                total += nbytes
            for name, keyword in self._keywords.items():
                batch.put(name, position, keyword.read(file))
        self._bet = *self._bet[:2], total
