"""The dataset that a pair of schemas describes: fields coerced, normalized, reordered, packed."""

import math
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from ...core.batch import Batch
from ...core.dataset import Options
from ...core.errors import DataError
from ...core.files import Files, PathLike
from ...core.syscalls import Ints
from ...core.tensors import convert, torch_dtype
from ..dataset import Hdf5Dataset, find_groups
from ..fields import Field
from ..found import Found
from ..jag_fill import scaled
from ..probe import Prober
from ..reader import Reader
from .schemas import Rule, read_schemas


class SchemaDataset(Hdf5Dataset):
    """What `Hdf5Dataset.from_schemas` gives."""

    def __init__(
        self,
        files: Files,
        data_schema: PathLike,
        experiment_schema: PathLike | None = None,
        *,
        base_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._rules, packed = read_schemas(data_schema, experiment_schema)
        paths = {name: [rule.path for rule in rules] for name, rules in self._rules.items()}
        self.packs = {name: fields for name, fields in paths.items() if name in packed}
        fields = [path for members in paths.values() for path in members]
        skip = options.get("on_error") == "skip"
        groups = find_groups(files, fields, base_dir, storage_options, skip)
        self._start(Reader(groups, Prober(list(map(Field, fields)))), list(paths), options)

    def _fill(self, batch: Batch, found: Found) -> None:
        first = 0
        for name, rules in self._rules.items():
            columns = [found.column(first + k) for k in range(len(rules))]
            first += len(rules)
            if not any(isinstance(column, list) for column in columns):
                batch.assign(
                    name, found.at.positions, self._output(name, columns, found.at.indices)
                )
                continue
            for row, position in enumerate(found.at.positions.tolist()):  # text, or uneven lengths
                values = [c[row] if isinstance(c[row], str) else c[row][None] for c in columns]
                output = self._output(name, values, found.at.indices[row:])
                batch.put(name, position, output if isinstance(output, str) else output[0])

    def _output(self, name: str, columns: list[Any], indices: Ints) -> Any:
        rules, parts = self._rules[name], []
        for rule, column in zip(rules, columns):
            try:
                parts.append(_apply(rule, column, name in self.packs))
                if name in self.packs and parts[-1].dtype != parts[0].dtype:
                    raise DataError(
                        f"is {parts[-1].dtype}, but {rules[0].path!r} in its pack is "
                        f"{parts[0].dtype}. Coerce them to one type"
                    )
            except DataError as problem:
                if len(indices) > 1 and not isinstance(column, str) and len(column) > 1:
                    for row in range(len(column)):  # find the sample at fault
                        self._output(name, [c[row : row + 1] for c in columns], indices[row:])
                where = f"{self.origin(int(indices[0]))}: {rule.path!r}"
                raise DataError(f"{where} {problem} ({rule.where}).") from None
        if name not in self.packs:
            return parts[0]
        return np.concatenate([part.reshape(len(part), -1) for part in parts], 1)


def _apply(rule: Rule, values: NDArray[Any] | str, packed: bool) -> Any:
    """``(samples, ...)`` stored values, with the directives applied."""
    if isinstance(values, str) or values.dtype.kind not in "biufc":
        if packed or rule.dtype or rule.scale or rule.dims:
            raise DataError("is text, which cannot be packed, coerced or scaled. Leave it as it is")
        return values
    if rule.dtype:
        try:
            values = convert(values, torch_dtype(rule.dtype)).numpy()
        except OverflowError as cause:
            raise DataError(f"cannot be {rule.dtype}: {cause}. Coerce to a wider type") from None
    count, stored, channels = len(values), values.shape[1:], rule.channels
    size, planar = math.prod(stored), (channels, *rule.dims)
    if size % channels or (rule.dims and size != math.prod(planar)):
        raise DataError(
            f"has {size:,} values, which is not {channels} channels of {list(rule.dims or [])}. "
            "Correct dims or channels"
        )
    is_planar = channels > 1 and stored == planar != (*rule.dims, channels)
    if is_planar and rule.stored_last:
        raise DataError(f"is stored as {stored}, with its channel first. Correct the layout")
    last = not is_planar and rule.stored_last is not False
    pixels = size // channels
    if rule.scale:
        if values.dtype.kind != "f":
            raise DataError(f"is {values.dtype}, which cannot be scaled. Coerce it to float")
        scale, bias = (np.tile if last else np.repeat)([rule.scale, rule.bias], pixels).reshape(
            2, -1
        )
        values, lost = scaled(values.reshape(count, size), scale, bias, values.dtype)
        if lost:
            raise DataError(f"is too large for {values.dtype} once scaled. Coerce it to double")
    moved = last and rule.to_first and channels > 1
    if moved:
        values, stored = values.reshape(count, pixels, channels).swapaxes(1, 2), (size,)
    if rule.dims:
        stored = planar if moved or not last or channels == 1 else (*rule.dims, channels)
    return values.reshape(count, *stored)
