"""Making a batch of samples, with one ndim and one dtype for each output."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from ..core import buffers, tensors
from ..core.errors import BatchError, UsageError
from ..core.samples import Samples
from .ragged import RaggedBatch
from .transfer import Parcel

Name = str | int | tuple[Any, ...]
Origin = Callable[[int], str]

_PYTHON_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}
_WARM_BYTES = 1 << 20  # for less, fresh memory costs no more than borrowing ours
_REMEDIES = {
    "dtype": "Give the dataset a dtype that holds both, as in dtype={{{name!r}: torch.float64}}.",
    "ndim": "Keep such samples in separate datasets, or reshape them in a transform.",
    "shape": "To batch different shapes, pass collate_fn=Collate(ragged=[{name!r}]) or "
    "Collate(pad={{{name!r}: 0}}).",
}


class Collate:
    """A ``collate_fn`` that never casts: samples that disagree raise, naming both.

    Samples are tensors, NumPy arrays, numbers or text, or dicts, tuples and lists of them. An
    output is named by its key or its position in a tuple; a nested one by its own key or by the
    tuple of keys that leads to it; a sample that is a bare array by 0.

    Args:
        ragged: Outputs whose shapes may differ. Each becomes a `RaggedBatch`.
        pad: Outputs to pad to the batch's largest shape, each with its fill. A dict gains
            ``"<name>_valid"``, a bool mask of the same shape, false on padding; in a tuple the
            output becomes the pair ``(padded, valid)``.
        dtypes: The dtype that each of these outputs must already have.
        ndims: The number of axes that one sample must have in each of these outputs.

    Example:
        >>> Collate(pad={"flux": 0})([{"flux": torch.ones(1)}, {"flux": torch.ones(2)}])
        {'flux': tensor([[1., 0.],
                [1., 1.]]), 'flux_valid': tensor([[ True, False],
                [ True,  True]])}
    """

    def __init__(
        self,
        *,
        ragged: Iterable[Name] | Name = (),
        pad: Mapping[Any, complex] | None = None,
        dtypes: Mapping[Any, Any] | None = None,
        ndims: Mapping[Any, int] | None = None,
    ) -> None:
        for option, value in ("pad", pad), ("dtypes", dtypes), ("ndims", ndims):
            if not isinstance(value, Mapping | None):
                raise UsageError(
                    f"{option} is {value!r}. Give a dict by output, like {{'image': ...}}."
                )
        self.ragged = [ragged] if isinstance(ragged, str | int) else list(ragged)
        self.pad, self.ndims = dict(pad or {}), dict(ndims or {})
        self.dtypes = {name: tensors.torch_dtype(kind) for name, kind in (dtypes or {}).items()}
        self._named = {*self.ragged, *self.pad, *self.dtypes, *self.ndims}
        if both := [name for name in self.ragged if name in self.pad]:
            raise UsageError(f"{both[0]!r} is in both ragged and pad. Choose one.")

    def __repr__(self) -> str:
        options = {key: getattr(self, key) for key in ("ragged", "pad", "dtypes", "ndims")}
        return f"Collate({', '.join(f'{key}={value}' for key, value in options.items() if value)})"

    def __call__(self, samples: Sequence[Any]) -> Any:
        """The batch: dicts and tuples keep their form, arrays gain an axis, text makes a list."""
        if not len(samples):
            raise BatchError("Cannot make a batch of no samples.")
        seen: list[Any] = []
        if type(samples) is Samples and (columns := samples.columns()) is not None:
            if not self._named and set(map(type, columns.values())) == {Tensor}:
                return Parcel(columns) if get_worker_info() else dict(columns)
            batch = self._mapping(columns, (), samples.origin, seen)
        else:
            items = list(samples)
            batch = self._merge(items, (), lambda k: getattr(items[k], "origin", ""), seen)
        if self._named and (unknown := self._named.difference(seen)):
            raise UsageError(
                f"Collate names {unknown.pop()!r}, but the samples' arrays are {seen}. "
                "Check the name."
            )
        return batch

    def _merge(self, values: Any, path: tuple[Any, ...], origin: Origin, seen: list[Any]) -> Any:
        """The batch of one part of the samples. ``values`` is a list, or is stacked already."""
        name = self._name(path)
        kind = "array"
        if type(values) is not Tensor:
            cls, *others = set(map(type, values))
            dense = not (others or name in self.ragged or name in self.pad)
            if dense and (stacked := _stacked(values, cls)) is not None:
                values = stacked
            else:
                kind = (not others and _kind_of_type(cls)) or _agreed(values, "kind", name, origin)
        if kind == "array":
            seen.append(name)
            return self._arrays(values, name, origin)
        if kind == "mapping":
            if not len(set().union(*values)) == len(values[0]) == min(map(len, values)):
                _agreed(values, "keys", name, origin)
            columns = {key: [value[key] for value in values] for key in values[0]}
            return self._mapping(columns, path, origin, seen)
        if kind == "sequence":
            _agreed(values, "length", name, origin)
            parts = [
                self._merge(list(column), (*path, k), origin, seen)
                for k, column in enumerate(zip(*values))
            ]
            remake = list if isinstance(values[0], list) else getattr(values[0], "_make", tuple)
            return remake(parts)
        return list(values)

    def _name(self, path: tuple[Any, ...]) -> Any:
        return 0 if not path else path if path in self._named else path[-1]

    def _mapping(
        self, columns: Mapping[Any, Any], path: tuple[Any, ...], origin: Origin, seen: list[Any]
    ) -> dict[Any, Any]:
        batch: dict[Any, Any] = Parcel() if get_worker_info() else {}
        for key, values in columns.items():
            batch[key] = self._merge(values, (*path, key), origin, seen)
            if self.pad and self._name((*path, key)) in self.pad and isinstance(batch[key], tuple):
                if (mask := f"{key}_valid") in columns:
                    raise UsageError(f"Padding {key!r} adds {mask!r}, which exists. Rename that.")
                batch[key], batch[mask] = batch[key]
        return batch

    def _arrays(self, values: Any, name: Any, origin: Origin) -> Any:
        if not isinstance(values, Tensor):
            if set(map(type, values)) != {Tensor}:
                values = [_tensor(value, name, origin, k) for k, value in enumerate(values)]
            _agreed(values, "dtype", name, origin)
            _agreed(values, "ndim", name, origin)
        elif name not in self._named:
            return values
        for trait, declared in ("dtype", self.dtypes), ("ndim", self.ndims):
            if name in declared and (found := getattr(values[0], trait)) != declared[name]:
                raise BatchError(
                    f"Cannot batch {name!r}: {_who(0, origin)} has {trait} {found}, but Collate "
                    f"declares {declared[name]}. Change the declaration, or the dataset's output."
                )
        if name in self.ragged:
            return RaggedBatch(values)
        if name in self.pad:
            ragged = RaggedBatch(values)
            try:
                return ragged.pad(self.pad[name]), ragged.mask()
            except BatchError as error:
                raise BatchError(f"Cannot batch {name!r}: {error}") from None
        if isinstance(values, Tensor):
            return values
        _agreed(values, "shape", name, origin)
        stacked = _stacked(values, Tensor) if set(map(type, values)) == {Tensor} else None
        return torch.stack(values) if stacked is None else stacked


def _stacked(values: Sequence[Any], cls: type) -> Tensor | None:
    """Numbers, arrays or tensors of one class, stacked. None unless they plainly agree."""
    first = values[0]
    try:
        if cls is Tensor:
            if len(set(map(_TRAITS["dtype"], values))) > 1:
                return None
            out = None
            if first.nbytes * len(values) >= _WARM_BYTES or get_worker_info():
                out = tensors.empty((len(values), *first.shape), first.dtype, first.device)
            return torch.stack(values, out=out)  # type: ignore[arg-type]
        if cls in _PYTHON_DTYPES or issubclass(cls, np.number | np.bool_):
            return torch.from_numpy(np.array(values, _PYTHON_DTYPES.get(cls, cls)))
        numeric = cls is np.ndarray and first.dtype.kind in "biufc"
        if numeric and len({(value.dtype, value.shape) for value in values}) == 1:
            array = buffers.empty((len(values), *first.shape), first.dtype.newbyteorder("="))
            np.concatenate(values, None, out=array.reshape(-1))
            return torch.from_numpy(array)
    except (RuntimeError, OverflowError, TypeError, ValueError):  # the caller finds the cause
        pass
    return None


def _kind(value: Any) -> str:
    cls: type = type(value)
    return _kind_of_type(cls) or ("array" if value.dtype.kind in "biufc" else "text or object")


@functools.lru_cache(256)
def _kind_of_type(cls: type) -> str | None:
    if issubclass(cls, np.ndarray | np.generic):
        return None  # it depends on the dtype
    if issubclass(cls, Tensor | int | float | complex):
        return "array"
    if issubclass(cls, Mapping):
        return "mapping"
    return "sequence" if issubclass(cls, list | tuple) else "text or object"


_TRAITS: dict[str, Callable[[Any], Any]] = {
    "kind": _kind,
    "keys": set,
    "length": len,
    "dtype": operator.attrgetter("dtype"),
    "ndim": operator.attrgetter("ndim"),
    "shape": lambda tensor: tuple(tensor.shape),
}


def _agreed(values: Sequence[Any], trait: str, name: Any, origin: Origin) -> Any:
    """The trait that all values share."""
    found = list(map(_TRAITS[trait], values))
    if found.count(found[0]) == len(found):
        return found[0]
    k = next(k for k, other in enumerate(found) if other != found[0])
    remedy = _REMEDIES.get(trait, "Give every sample the same form.").format(name=name)
    raise BatchError(
        f"Cannot batch {name!r}: {_who(k, origin)} has {trait} {found[k]}, but {_who(0, origin)} "
        f"has {trait} {found[0]}. {remedy}"
    )


def _who(position: int, origin: Origin) -> str:
    return f"sample {position}" + (f" ({where})" if (where := origin(position)) else "")


def _tensor(value: Any, name: Any, origin: Origin, position: int) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        if np.ma.is_masked(value):
            raise TypeError("a tensor has no mask")
        return tensors.from_numpy(np.asarray(value, _PYTHON_DTYPES.get(type(value))))
    except (TypeError, OverflowError) as error:
        raise BatchError(
            f"Cannot batch {name!r}: no tensor holds the value of {_who(position, origin)}: "
            f"{error}. Convert or fill it in the dataset."
        ) from None


collate = Collate()
