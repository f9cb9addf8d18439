"""Where cutouts lie: for each sample, a mosaic and the corner of a box in it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import UsageError
from ..core.jit import kernel
from ..core.syscalls import Ints

Floats = NDArray[np.float64]


class Listed:
    """Cutouts about given centres, placed as ``Cutout2D`` places them."""

    def __init__(self, mosaics: Ints, centers: Floats, size: tuple[int, ...]) -> None:
        self._mosaics, self._corners = mosaics, corners_of(centers, size).astype(np.int64)

    def __len__(self) -> int:
        return len(self._mosaics)

    def at(self, indices: Ints) -> tuple[Ints, Ints]:
        """These samples' mosaics, and the ``(N, axes)`` positions of their first pixels."""
        return self._mosaics[indices], self._corners.take(indices, 0)


class Grid:
    """Cutouts ``stride`` apart from each mosaic's first pixel, until one reaches its last.

    Places are worked out when asked for, so that a larger mosaic takes no more memory.
    """

    def __init__(self, shapes: Ints, size: tuple[int, ...], stride: tuple[int, ...]) -> None:
        self._stride = np.array(stride)
        needed = np.maximum(-((size - shapes) // self._stride), 0) + 1
        self._counts = np.minimum(needed, -(-shapes // self._stride))
        self._firsts = np.append(0, self._counts.prod(1).cumsum())

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def at(self, indices: Ints) -> tuple[Ints, Ints]:
        """These samples' mosaics, and the ``(N, axes)`` positions of their first pixels."""
        mosaics = self._firsts.searchsorted(indices, "right") - 1
        steps, rest = self._counts.take(mosaics, 0), indices - self._firsts[mosaics]
        for axis in range(len(self._stride) - 1, 0, -1):
            rest, steps[:, axis] = np.divmod(rest, steps[:, axis])
        steps[:, 0] = rest
        return mosaics, steps * self._stride


def corners_of(centers: Floats, size: tuple[int, ...]) -> Floats:
    """The first pixel of the cutout about each centre."""
    return np.ceil(centers - np.divide(size, 2))


@kernel
def move_inside(mosaics: Ints, corners: Ints, limits: Ints, moved: Ints) -> bool:
    """Bring each corner between 0 and its mosaic's limit. Returns whether any was not."""
    some = False
    for k in range(len(mosaics)):
        for axis in range(corners.shape[1]):
            moved[k, axis] = min(max(corners[k, axis], 0), limits[mosaics[k], axis])
            some |= not 0 <= corners[k, axis] <= limits[mosaics[k], axis]
    return some


def extents(name: str, value: Any, axes: int = 2) -> tuple[int, ...]:
    """A size or a stride as whole pixels. One number stands for each of ``axes``."""
    numbers = list(value) if np.ndim(value) == 1 else [value] * axes
    if len(numbers) < 2 or not all(
        isinstance(n, int | float | np.number) and 1 <= n < 2**31 and n == int(n) for n in numbers
    ):
        raise UsageError(
            f"{name} is {value!r}. Give a whole number of pixels, 1 or more, or (height, width)."
        )
    return tuple(map(int, numbers))


def listed_centers(centers_yx: Any, mosaics: int, axes: int) -> tuple[Ints, Floats]:
    """Each centre's mosaic, and the centres, from one array or an array for each mosaic."""
    try:
        nested = len(centers_yx) and (np.ndim(centers_yx[0]) == 2 or not np.size(centers_yx[0]))
        parts: Sequence[Any] = centers_yx if nested else [centers_yx]
        arrays = [np.ma.filled(np.ma.asarray(part, np.float64), np.nan) for part in parts]
        arrays = [array if array.size else np.empty((0, axes)) for array in arrays]
        found = f"{len(arrays)} arrays, of shapes {[array.shape for array in arrays[:5]]}"
    except (TypeError, ValueError, KeyError) as error:
        arrays, found = [], f"no array of numbers ({error})"
    if len(arrays) != mosaics or any(array.shape[1:] != (axes,) for array in arrays):
        raise UsageError(
            f"centers_yx has {found}. Give one (N, {axes}) array for each of the {mosaics} mosaics."
        )
    return np.arange(mosaics).repeat(list(map(len, arrays))), np.concatenate(arrays)


def z_order(cells: Ints) -> Ints:
    """A number for each ``(N, axes)`` cell of a grid, such that close numbers are close cells."""
    numbers = np.zeros(len(cells), np.int64)
    widths = [int(most).bit_length() for most in cells.max(0, initial=0)]
    for bit in reversed(range(max(widths))):
        for axis in (axis for axis, width in enumerate(widths) if bit < width):
            numbers = numbers << 1 | cells[:, axis] >> bit & 1
    return numbers
