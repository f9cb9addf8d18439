"""Drawing a sample, a batch or a dataset."""

import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from ..batching.ragged import RaggedBatch
from ..core.concat import checked_indices
from ..core.dataset import check_choice
from ..core.errors import DataError, SciloadError, UsageError
from ..core.samples import Sample, Samples, SampleTuple
from .pictures import Channels, Panel, Stretch, caption, look_of, panels
from .scanning import outputs_of, scan, sources

try:
    from matplotlib import pyplot
    from matplotlib.figure import Figure
except ImportError as error:
    raise SciloadError("Drawing needs matplotlib: pip install 'torch-sciload[plot]'") from error

_COLUMNS = 8
_USUAL_PANELS = 16
_INCHES = 1.5

_Block = tuple[list[str], list[list[Panel]]]  # a sample's lines of title, and its rows of panels


class _Figure(Figure):
    def _ipython_display_(self) -> None:
        """Appear once in a notebook, though pyplot and the cell's value would each show it."""
        from IPython.display import display_png

        pyplot.close(self)
        encoded = io.BytesIO()
        self.savefig(encoded, format="png")
        display_png(encoded.getvalue(), raw=True)


def show(
    data: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    count: int | None = None,
    indices: Sequence[int] | None = None,
    outputs: Sequence[Any] | str | None = None,
    channels: Channels = None,
    stretch: Stretch | None = None,
    origin: str | None = None,
    classes: Sequence[str] | None = None,
    batched: bool | None = None,
) -> Figure:
    """Draw images, composites of bands, spectra, or views by channels. Returns the figure.

    NaN is purple. Each sample's title is its label and its other single values.

    Args:
        data: A dataset, a loader (its first batch), a batch, a sample, or a tensor or array.
        path: Save the figure there, in the format that its suffix names, and open no window.
        count: How many samples, from the first. By default, about 16 panels' worth.
        indices: Which samples, in place of the first few.
        outputs: Which outputs. By default the first four that are images or long curves.
        channels: One index, three (red, green, blue), or "all" for a panel each. By default
            bands make a composite, the first as blue, and a cube of over 12 planes is averaged.
        stretch: "zscale" (the default for FITS and HDF5), "asinh" or "minmax".
        origin: Where row 0 is: "lower" (FITS) or "upper". A batch does not know its format, so it
            is drawn as FITS unless it holds 8-bit colour or views.
        classes: The names that a batch's "label" indexes. A dataset or loader has its own.
        batched: Whether a plain dict, tuple or tensor has a batch axis, if the guess is wrong.
    """
    check_choice("stretch", stretch, [None, "zscale", "asinh", "minmax"])
    check_choice("origin", origin, [None, "lower", "upper"])
    if isinstance(channels, str):
        check_choice("channels", channels, ["all"])
    wanted = [outputs] if isinstance(outputs, str) else outputs
    given: dict[str, Any] = {"stretch": stretch, "origin": origin, "channels": channels}
    given["classes"] = None if classes is None else {"label": classes, 1: classes}
    changes = {key: value for key, value in given.items() if value is not None}

    blocks: list[_Block] = []
    for index, sample, look in _items(data, count, indices, batched):
        look = look._replace(**changes)
        if not (rows := panels(sample, look, wanted)):
            raise UsageError(f"There is nothing to draw: none of {list(sample)} is an array.")
        blocks.append((caption(sample, look) or [f"#{index}"], rows))
        used = sum(_span(panel) for _, rows in blocks for row in rows for panel in row)
        if count is None and indices is None and used >= _USUAL_PANELS and len(blocks) > 1:
            break
    if not blocks:
        failure = DataError if getattr(data, "skipped", None) else UsageError
        raise failure("There is nothing to draw: no sample was given, or none can be read.")
    figure = _draw(blocks)
    if path is not None:
        pyplot.close(figure)
        figure.savefig(path)
    elif figure.canvas.required_interactive_framework:
        pyplot.show()
    return figure


def _items(data: Any, count: int | None, indices: Any, batched: bool | None) -> Any:
    """Each chosen sample's index, outputs and look, read only when asked for."""
    look, most = look_of(data), _USUAL_PANELS if count is None else count

    def chosen(size: int) -> list[int]:
        return checked_indices(
            range(min(most, size)) if indices is None else indices, size
        ).tolist()

    if hasattr(data, "__iter__") and (isinstance(data, DataLoader) or hasattr(data, "loader")):
        dataset = getattr(data, "loader", data).dataset
        look = look_of(next(sources(dataset, [0]))[0]) if hasattr(dataset, "__len__") else look
        data, batched = next(iter(data)), True
    if isinstance(data, str | os.PathLike) or not hasattr(data, "__len__"):
        raise UsageError(f"Cannot draw {data!r}. Give a dataset, a loader, a batch or a sample.")
    if not isinstance(data, Mapping | Sequence | Tensor | np.ndarray | RaggedBatch):
        for index in chosen(len(data)):
            for piece in scan(data, [index]):
                yield from ((index, sample, look_of(piece.source)) for sample in piece.samples())
    elif isinstance(data, Samples | list) and all(isinstance(s, Mapping | tuple) for s in data):
        yield from ((k, outputs_of(data[k]), look_of(data[k])) for k in chosen(len(data)))
    elif _is_batch(data) if batched is None else batched:
        columns = outputs_of(data)
        for k in chosen(min(map(len, columns.values()))):
            yield k, {name: column[k] for name, column in columns.items()}, look
    else:
        yield 0, outputs_of(data), look


def _is_batch(data: Any) -> bool:
    """Our samples say that they are samples. Anything else is judged by its shapes."""
    if isinstance(data, Sample | SampleTuple):
        return False
    parts = outputs_of(data)
    if any(isinstance(part, RaggedBatch | list) for part in parts.values()):
        return True
    shapes: list[Any] = [getattr(part, "shape", ()) for part in parts.values()]
    if not shapes or not all(shapes) or len({shape[0] for shape in shapes}) > 1:
        return False
    shape = max(shapes, key=len)
    if len(shape) > 3 or len(shape) > min(map(len, shapes)):
        return True
    if len(shape) == 3:
        return isinstance(data, Mapping) or (shape[0] not in (1, 3) and shape[2] > 4)
    return len(shape) == 2 and (
        shape[1] > 8 * shape[0] or (isinstance(data, Mapping) and "image" not in parts)
    )


def _span(panel: Panel) -> int:
    return 1 if panel.origin else 3


def _draw(blocks: list[_Block]) -> Figure:
    """Set each sample's block of panels in lines, like words. Places are in inches."""
    blocks = [(title, _wrapped(rows)) for title, rows in blocks]
    widths = [max(sum(map(_span, row)) for row in rows) for _, rows in blocks]
    named = any(len(rows) > 1 or len(rows[0]) > 1 for _, rows in blocks)
    cell = _INCHES * max(1, min(3, 4.5 / sum(widths), 3 / len(blocks[0][1])))
    head, gap = 0.1 + 0.16 * max(len(title) for title, _ in blocks), 0.2 if named else 0.06
    corners, left, top, used, width, height = [], gap, head, 0, 0.0, 0.0
    for (_, rows), wide in zip(blocks, widths):
        if used and used + wide > _COLUMNS:
            left, top, used = gap, height + head, 0
        corners.append((left, top))
        left, used = left + wide * cell + gap, used + wide
        width, height = max(width, left), max(height, top + len(rows) * cell + 0.06)
    figure = pyplot.figure(figsize=(width, height), dpi=100, FigureClass=_Figure)
    for (title, rows), (left, top) in zip(blocks, corners):
        for r, row in enumerate(rows):
            x = left
            for panel in row:
                box = np.array([x, height - top - (r + 1) * cell, _span(panel) * cell, cell])
                box += (0.015, 0.015, -0.03, -0.03) if panel.origin else (0.45, 0.36, -0.5, -0.39)
                axes = figure.add_axes(tuple(box / [width, height, width, height]))
                _fill(axes, panel, named)
                if r == 0 and panel is row[0]:
                    axes.set_title("\n".join(title), size=9, pad=3, parse_math=False)
                x += _span(panel) * cell
    return figure


def _wrapped(rows: list[list[Panel]]) -> list[list[Panel]]:
    return [row[k : k + _COLUMNS] for row in rows for k in range(0, len(row), _COLUMNS)]


def _fill(axes: Any, panel: Panel, named: bool) -> None:
    if panel.origin:
        axes.imshow(panel.values, origin=panel.origin)
        axes.set_axis_off()
    else:
        name, x = panel.x or ("", np.arange(panel.values.shape[1]))
        axes.plot(x, panel.values.T, linewidth=0.7, marker="." if len(x) <= 64 else "")
        axes.set_xlabel(name, size=7, labelpad=1, parse_math=False)
        axes.tick_params(labelsize=7)
    if named or not panel.origin or "mean" in panel.name:
        box = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 1}
        place = {"transform": axes.transAxes, "va": "top", "parse_math": False}
        axes.text(0.02, 0.97, panel.name, size=7, bbox=box, **place)
