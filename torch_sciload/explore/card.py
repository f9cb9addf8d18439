"""A dataset described: as text for ``repr``, and as an HTML card for notebooks."""

import base64
import io
from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np

from .pictures import Panel, caption, look_of, panels
from .scanning import Piece, class_names, form, plural, scan

_THUMBNAILS = 8
_SIDE = 96
_MOST_OUTPUTS = 24
_CARD_BYTES = 256 << 20  # the card stops reading samples after this much
_CELL = 'style="text-align:left;padding:1px 16px 1px 0"'


def _read(dataset: Any, count: int) -> tuple[list[Piece], list[str]]:
    """Some of the first samples, untransformed, and the reasons why others are missing."""
    pieces, problems, nbytes = [], [], 0
    try:
        for piece in scan(dataset, range(min(count, len(dataset))), survey=True, raw=True):
            problems += [f"Sample {i} cannot be read: {error}" for i, error in piece.errors.items()]
            pieces += [piece] * len(piece.indices)
            nbytes += sum(getattr(column, "nbytes", 0) for column in piece.columns.values())
            if nbytes > _CARD_BYTES:
                break
    except Exception as error:  # debuggers and tracebacks describe objects that are half built
        problems.append(f"Its samples cannot be read: {error}")
    return pieces, problems[:1]


def _heading(dataset: Any) -> str:
    name = type(dataset).__name__
    try:
        heading = f"{name}: {plural(len(dataset), 'sample')}"
    except AttributeError:
        return name
    if hasattr(dataset, "files"):
        return f"{heading} from {plural(len(dataset.files), 'file')}"
    return f"{heading} from {plural(len(getattr(dataset, 'datasets', [0])), 'dataset')}"


def _outputs(dataset: Any, pieces: list[Piece]) -> list[tuple[str, str, str, str]]:
    """Name, shape, dtype and classes of each output of the first sample."""
    if not pieces:
        return [(name, "", "", "") for name in getattr(dataset, "outputs", ())]
    rows, classes = [], class_names(pieces[0].source)
    for name, column in pieces[0].columns.items():
        (shape, dtype), names = form(column[0]), list(map(str, classes.get(name, ())))
        listed = f"{len(names):,} classes: {', '.join(names[:6])}{', ...' * (len(names) > 6)}"
        rows.append((str(name), str(shape), dtype, listed if names else ""))
    more = [(f"... {len(rows) - _MOST_OUTPUTS} more", "", "", "")] * (len(rows) > _MOST_OUTPUTS)
    return rows[:_MOST_OUTPUTS] + more


def _notes(dataset: Any) -> list[str]:
    """The files, and the options that change what a loader gets."""
    notes = [_heading(part) for part in getattr(dataset, "datasets", ())[:8]]
    if files := getattr(dataset, "files", None):
        first, last = str(files[0]), str(files[-1])
        last = last.removeprefix(first.rpartition("/")[0] + "/")
        rest = f"{' ... ' if len(files) > 2 else ', '}{last}" * (len(files) > 1)
        notes.append(f"files: {first}{rest}")
    if (transform := getattr(dataset, "transform", None)) is not None:
        notes.append(f"then: {getattr(transform, '__name__', type(transform).__name__)}")
    if getattr(dataset, "_skipped", None) is not None:
        notes.append(f"skipped so far: {plural(len(dataset.skipped), 'sample')}")
    if left_out := getattr(dataset, "skipped_files", None):
        notes.append(f"left out as unreadable: {plural(len(left_out), 'file')}")
    dropped = getattr(dataset, "dropped", 0)  # a count, or the rows
    if count := dropped if isinstance(dropped, int) else np.size(dropped):
        notes.append(f"dropped: {plural(count, 'sample')}")
    return notes


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Rows of cells as lines of text, in columns."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def summary(dataset: Any) -> str:
    """The size, the files, and the outputs of the first sample. It never raises."""
    pieces, problems = _read(dataset, 1)
    table = aligned(_outputs(dataset, pieces))
    return _printable("\n  ".join([_heading(dataset), *table, *_notes(dataset), *problems]))


def card(dataset: Any) -> str:
    """The summary and thumbnails, as HTML that has no script and needs no other file."""
    pieces, problems = _read(dataset, _THUMBNAILS)
    rows = [("output", "shape", "dtype", ""), *_outputs(dataset, pieces)]
    table = "".join(
        f"<tr>{''.join(f'<{tag} {_CELL}>{escape(cell)}</{tag}>' for cell in row)}</tr>"
        for tag, row in zip(["th"] + ["td"] * len(rows), rows)
    )
    notes = "".join(f"<div>{escape(note)}</div>" for note in _notes(dataset) + problems)
    return _printable(
        '<div style="border:1px solid #8886;border-radius:6px;padding:10px;font-size:13px">'
        f"<b>{escape(_heading(dataset))}</b>"
        f'<table style="font-size:inherit">{table}</table>{notes}'
        '<div style="display:flex;flex-wrap:wrap;gap:8px;margin-top:8px">'
        f"{''.join(map(_thumbnail, pieces))}</div></div>"
    )


def _printable(text: str) -> str:
    """File names that are not UTF-8 hold surrogates, which no terminal or notebook takes."""
    return text.encode(errors="backslashreplace").decode()


def _thumbnail(piece: Piece) -> str:
    (sample,), look = piece.samples(), look_of(piece.source)._replace(side=2 * _SIDE)
    if not (rows := panels(sample, look)):
        return ""
    lines = "<br>".join(map(escape, caption(sample, look) or [f"#{piece.indices[0]}"]))
    picture = _image(rows[0][0]) if rows[0][0].origin else _curve(rows[0][0])
    return f'<div style="text-align:center;font-size:11px">{picture}<br>{lines}</div>'


def _image(panel: Panel) -> str:
    from PIL import Image

    encoded = io.BytesIO()
    Image.fromarray(panel.values[:: -1 if panel.origin == "lower" else 1]).save(encoded, "PNG")
    return (
        f'<img alt="{escape(panel.name)}" style="width:{_SIDE}px;height:{_SIDE}px;'
        'object-fit:contain;image-rendering:pixelated" '
        f'src="data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}">'
    )


def _curve(panel: Panel) -> str:
    values = panel.values[0, :: -(-panel.values.shape[1] // 400)]
    x = np.flatnonzero(np.isfinite(values))
    y = values[x] - values[x].max(initial=-np.inf)
    across, down = x * 2 * _SIDE / max(1, len(values) - 1), y * 62 / (y.min(initial=0) or 1) + 1
    points = " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(across, down))
    return (
        f'<svg width="{2 * _SIDE}" height="64">'
        f'<polyline fill="none" stroke="#3a7bd5" points="{points}"/></svg>'
    )
