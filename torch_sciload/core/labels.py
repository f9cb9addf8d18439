"""One value for each sample, held in memory: labels, and the columns of a catalogue."""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .batch import Batch
from .errors import UsageError
from .files import FileList
from .syscalls import Ints

LabelsLike = Sequence[Any] | NDArray[Any] | Tensor | Callable[[str], Any]


def class_indices(names: Any) -> tuple[Ints, list[str]]:
    """Each name's place among the distinct names in sorted order, and those names."""
    classes, indices = np.unique(np.asarray(names, str), return_inverse=True)
    return indices.astype(np.int64), classes.tolist()


class Labels:
    """The output ``"label"`` of a dataset that has one sample a file.

    Attributes:
        classes: For text labels, the sorted names that the output indexes. Otherwise None.
    """

    def __init__(self, labels: LabelsLike, files: FileList) -> None:
        self.classes: list[str] | None = None
        self._files, self._function = files, None
        if isinstance(labels, Mapping | Set | str):
            raise UsageError(
                f"labels is a {type(labels).__name__}. Give a list in the order of the files, or a "
                "function of the absolute path, such as lambda path: labels[Path(path).name]."
            )
        if callable(labels):
            first = labels(files[0])
            if np.ndim(first) > 0:  # arrays may be large, so each is made when it is needed
                self._function = labels
                return
            labels = [first, *map(labels, files[1:])]
        elif not files.ordered and len(files) > 1:
            raise UsageError(
                "labels is an array, but a search chose the order of the files, so they might not "
                "match. Give files as a list in the labels' order, or labels as a function of "
                "the path."
            )
        elif len(labels) != len(files):
            raise UsageError(
                f"There are {len(labels):,} labels for {len(files):,} files. Give one for each."
            )
        self._values = self._as_array(labels)

    def _as_array(self, labels: Any) -> NDArray[Any]:
        if isinstance(labels, Tensor):
            return labels.numpy(force=True).copy()
        if np.ma.is_masked(labels):
            raise UsageError("labels has masked entries. Fill them, or leave those files out.")
        if getattr(labels, "dtype", np.dtype(object)).kind not in "biufc":
            labels = list(labels)
            text = [isinstance(label, str | bytes) for label in labels]
            if all(text):
                indices, self.classes = class_indices(labels)
                return indices
            for i, label in enumerate(labels):
                if text[i] != text[0] or label is None or np.shape(label) != np.shape(labels[0]):
                    raise UsageError(
                        f"{self._files[i]}: its label is {label!r}, and the first is "
                        f"{labels[0]!r}. Give every file text, or numbers of one shape."
                    )
        values = np.array(labels)
        rounded = values.dtype.kind == "f" and any(
            type(label) is int and label != value for label, value in zip(labels, values.tolist())
        )
        if values.dtype.kind not in "biufc" or rounded:
            raise UsageError("No tensor dtype holds all these labels exactly. Give a NumPy array.")
        return values.astype(values.dtype.newbyteorder("="), copy=False)

    def read(self, indices: Ints, batch: Batch) -> None:
        """Add the labels of these files to a batch."""
        if self._function is None:
            batch.assign("label", None, self._values[indices])
            return
        for position, index in enumerate(indices.tolist()):
            batch.put("label", position, np.asarray(self._function(self._files[index])))
