"""From arrays as HDF5 has them to outputs: tensors' worth of numbers, or one text a sample."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.batch import Batch
from ..core.errors import DataError
from ..core.syscalls import Ints
from .files import text_of


def put_values(values: NDArray[Any], batch: Batch, name: str, positions: Ints) -> None:
    """Put ``values[k]`` at ``positions[k]`` of an output."""
    if values.dtype.kind in "biufc":
        return batch.assign(name, positions, values)
    for k, position in enumerate(positions.tolist()):
        stored = values[k, ...]
        if (value := text_of(stored)) is None:
            if stored.size != 1:
                raise several_values(stored.shape)
            value = stored.item()
            if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc":
                raise DataError(f"no tensor holds {value!r:.80}. Choose numbers or text.")
        batch.put(name, position, value)


def several_values(shape: tuple[int, ...]) -> DataError:
    """The error for a sample that is an array of texts or of variable-length arrays."""
    return DataError(
        f"a sample of it has {shape} values of variable length. Choose one for each output, with "
        "an index such as (path, 0)."
    )
