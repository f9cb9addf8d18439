"""Small tiled or scaled images, kept decoded once cutouts have cost as much as decoding it all."""

import math
import weakref

import numpy as np

from ..core.boxes import Boxes, read_plain
from ..core.errors import DataError
from ..core.source import MemorySource, Source, address
from .pixels import Image

MOST_KEPT_BYTES = 32 << 20  # for a dataset, in one process


class Kept:
    """An image is kept for as long as its `Image` lives, which a change to the file ends."""

    def __init__(self) -> None:
        self._decoded = weakref.WeakKeyDictionary[Image, MemorySource]()
        self._spent = weakref.WeakKeyDictionary[Image, float]()  # pixels decoded so far
        self._bytes: dict[int, int] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Kept, ()

    def read(self, image: Image, source: Source, boxes: Boxes, threads: int) -> None:
        """As `Image.read`."""
        decoded = not image.stored and (
            self._decoded.get(image) or self._keep(image, source, boxes)
        )
        if decoded:
            read_plain(decoded, 0, image.shape, image.dtype.itemsize, boxes)
        else:
            image.read(source, boxes, threads)

    def _keep(self, image: Image, source: Source, boxes: Boxes) -> MemorySource | None:
        pixels, spent = math.prod(image.shape), self._spent.get(image, 0)
        size = pixels * image.dtype.itemsize
        if spent < pixels or size + sum(self._bytes.copy().values()) > MOST_KEPT_BYTES:
            touched = math.prod(map(max, boxes.shape, image.tile_shape or boxes.shape))
            self._spent[image] = spent + len(boxes.starts) * touched
            return None
        self._bytes[id(image)] = size
        weakref.finalize(image, self._bytes.pop, id(image), None)
        room = np.empty(8 + size, np.uint8)
        try:
            image.read(source, Boxes.whole(image.shape, address(room) + 8))
        except DataError:  # a damaged tile fails only the cutouts that need it
            self._spent[image], self._bytes[id(image)] = -math.inf, 0
            return None
        self._decoded[image] = decoded = MemorySource(source.name, room, source.stamp)
        return decoded
