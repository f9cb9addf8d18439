"""From a sample to panels of 8-bit pixels or curves, which cards and figures then lay out."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core import tensors
from ..core.errors import UsageError
from .scanning import as_array, class_names, is_a

Stretch = Literal["zscale", "asinh", "minmax"]
Channels = int | Sequence[int] | Literal["all"] | None

_NAN_COLOR = (150, 40, 110)
_MOST_BANDS = 12  # more planes than this are a cube
_MOST_PANELS = 32
_MOST_FLAGS = 32  # an integer image with no more values than this is a mask
_AXIS = re.compile(r"wave|lam|loglam|freq|time|mjd|energy", re.IGNORECASE)
_FITS_NAME = re.compile(r"\.(fits?|fts|fz)\b", re.IGNORECASE)
_IMAGE_NAME = re.compile(r"\.(png|jpe?g|jp2|jxl|tiff?|bmp|webp|p[bgpn]m|gif)\b", re.IGNORECASE)


class Look(NamedTuple):
    """What a sample's source says about drawing it. None leaves a choice to the pixels."""

    origin: str | None = None
    stretch: Stretch | None = None
    color: str | None = None  # of a photograph; otherwise channels are bands, the bluest first
    classes: Mapping[Any, Sequence[str]] = {}
    channels: Channels = None
    side: int = 1024  # larger images are thinned to this
    unflatten: Callable[..., Any] | None = None  # of a JAG dataset whose samples are flat


class Panel(NamedTuple):
    """An image, ``(H, W, 3)`` uint8 with row 0 first in the file, or curves, ``(lines, W)``."""

    name: str
    values: NDArray[Any]
    origin: str = ""  # "lower" or "upper" for an image
    x: tuple[str, NDArray[Any]] | None = None


def look_of(source: Any) -> Look:
    """How to draw the samples of a dataset, or a sample that knows its file."""
    place, classes = getattr(source, "origin", None), class_names(source)
    place = place if isinstance(place, str) else ""
    if is_a(source, "Fits") or _FITS_NAME.search(place):
        return Look("lower", "zscale", None, classes)
    if is_a(source, "ImageDataset") or _IMAGE_NAME.search(place):
        return Look("upper", "minmax", getattr(source, "color", "rgb"), classes)
    origin = "upper" if place or is_a(source, ("Hdf5", "Jag")) else None
    return Look(
        origin,
        classes=classes,
        unflatten=getattr(source, "unflatten", None) if is_a(source, "Jag") else None,
    )


def caption(sample: Mapping[Any, Any], look: Look, most: int = 2) -> list[str]:
    """Lines of text from a sample's single numbers and text, its label first."""
    lines = []
    for name in sorted(sample, key=lambda name: name != "label" and name not in look.classes):
        value, array = sample[name], as_array(sample[name])
        if array is not None and array.size == 1 and array.ndim < 2:
            value, names = array.item(), look.classes.get(name, ())
            if isinstance(value, int) and 0 <= value < len(names):
                value, name = names[value], "label"
        elif not isinstance(value, str):
            continue
        text = f"{value:.4g}" if isinstance(value, float) else str(value)
        lines.append(text if name == "label" or isinstance(name, int) else f"{name} = {text}")
    return [line if len(line) <= 28 else line[:27] + "…" for line in lines[:most]]


def panels(
    sample: Mapping[Any, Any], look: Look, outputs: Sequence[Any] | None = None
) -> list[list[Panel]]:
    """Rows of panels for some outputs: by default the first few images and long curves."""
    if look.unflatten and outputs is None and "data" in sample:
        with contextlib.suppress(UsageError):  # a transform may have changed its length
            sample = look.unflatten(sample["data"], denormalize=False)
    arrays = {name: as_array(value) for name, value in sample.items()}
    drawable = {name: a for name, a in arrays.items() if a is not None and a.ndim and a.size}
    axes = [n for n, a in drawable.items() if a.ndim == 1 and _AXIS.match(str(n))]
    if outputs is None:
        rest = [name for name in drawable if name not in axes[:1]]
        large = [name for name in rest if drawable[name].ndim > 1 or drawable[name].size > 32]
        outputs = (large or rest or axes)[:4]
    rows: list[list[Panel]] = [[]]
    for name in outputs:
        if name not in drawable:
            raise UsageError(f"Cannot draw {name!r}. Choose from {list(drawable)}.")
        values = drawable[name]
        values = np.abs(values) if values.dtype.kind == "c" else values
        lines = values.size // values.shape[-1]
        thin = values.ndim < 4 and lines <= 8 and values.shape[-1] > 32 * lines
        if values.ndim == 1 or (thin and not look.color):
            same = [n for n in axes if n != name and len(drawable[n]) == values.shape[-1]]
            x = (str(same[0]), drawable[same[0]]) if same else None
            grid = [[Panel(str(name), values.reshape(lines, -1).astype(np.float64), x=x)]]
        else:
            grid = _image_panels(str(name), values, look)
        if len(grid) == len(rows) == 1:
            rows[0] += grid[0]
        else:
            rows += grid
    return [row for row in rows if row]


def _image_panels(name: str, values: NDArray[Any], look: Look) -> list[list[Panel]]:
    if values.ndim == 3 and values.shape[-1] <= 4 and min(values.shape[:2]) > _MOST_BANDS:
        values = np.moveaxis(values, -1, 0)  # channels last, as HDF5 files often have them
    step = -(-max(values.shape[-2:]) // look.side)
    values = values[..., ::step, ::step]
    photo = values.dtype == np.uint8 and look.origin != "lower" and values.shape[:-2] == (3,)
    look = look._replace(color=look.color or ("rgb" if photo else None))
    origin = look.origin or ("upper" if photo or values.ndim > 3 else "lower")

    def panel(title: str, planes: NDArray[Any], usual: Stretch = "zscale") -> Panel:
        return Panel(title, _pixels(planes, look.stretch or usual, look.color), origin)

    if values.ndim > 3:
        grid = values.reshape(-1, *values.shape[-3:])
        if len(grid) * grid.shape[1] <= _MOST_PANELS:
            return [
                [panel(f"{name}[{v}, {c}]", plane[None], "minmax") for c, plane in enumerate(view)]
                for v, view in enumerate(grid)
            ]
        name, values = f"{name}, mean over depth", np.stack([_mean(stack) for stack in grid])
    values, chosen = values.reshape(-1, *values.shape[-2:]), look.channels
    if isinstance(chosen, str):
        planes = enumerate(values[:_MOST_PANELS])
        return [[panel(f"{name}[{c}]", plane[None]) for c, plane in planes]]
    if chosen is not None and len(values) > 1:
        picks = np.atleast_1d(chosen)
        if len(picks) not in (1, 3) or not all(-len(values) <= c < len(values) for c in picks):
            raise UsageError(
                f"channels is {chosen!r}, and {name!r} has {len(values)}. Give one index, three "
                "(red, green, blue) or 'all'."
            )
        return [[panel(name, values[picks])]]
    if len(values) > _MOST_BANDS:
        return [[panel(f"{name}, mean of {len(values)}", _mean(values)[None])]]
    if look.color == "ycbcr" and len(values) == 3:
        from ..transforms import convert_color

        values = convert_color(tensors.from_numpy(values[None]), "ycbcr", "rgb")[0].numpy()
    if len(values) > 1 and look.color:
        values = values[::-1] if look.color == "bgr" else values[: 1 if len(values) == 2 else 3]
    elif len(values) > 1:  # the reddest, middle and bluest thirds of the bands
        thirds = np.array_split(values, 3) if len(values) > 2 else [values[:1], values, values[1:]]
        values = np.stack([_mean(third) for third in thirds[::-1]])
    return [[panel(name, values)]]


@np.errstate(over="ignore")
def _mean(planes: NDArray[Any]) -> NDArray[np.float64]:
    """The mean of the finite values along the first axis."""
    finite = np.isfinite(planes)
    counts = finite.sum(0)
    return planes.sum(0, np.float64, where=finite) / np.where(counts, counts, np.nan)


@np.errstate(all="ignore")
def _pixels(planes: NDArray[Any], stretch: Stretch, color: str | None) -> NDArray[np.uint8]:
    """``(H, W, 3)`` colours of one plane, or of three: red, green and blue."""
    values = planes.astype(np.float64)
    finite = np.isfinite(values)
    flags = np.unique(planes if planes.dtype.kind in "iu" else [])
    if not finite.any():
        levels = values
    elif color and stretch == "minmax" and planes.dtype == np.uint8 and len(planes) == 3:
        levels = values / 255
    elif stretch == "asinh" or (stretch == "zscale" and len(planes) == 3):
        levels = _asinh(values, finite)
    elif stretch == "zscale" and 1 < len(flags) <= _MOST_FLAGS:  # so that 4 shows beside 1024
        levels = flags.searchsorted(planes) / (len(flags) - 1)
    else:
        low, high = _limits(values[finite], stretch)
        levels = (values - low) / (high - low)
    pixels = np.rint(255 * np.nan_to_num(levels).clip(0, 1)).astype(np.uint8)
    pixels = np.moveaxis(pixels, 0, -1).repeat(3 // len(planes), -1)
    pixels[~finite[finite.any((1, 2))].all(0) | ~finite.any()] = _NAN_COLOR  # not for a lost band
    return pixels


def _limits(values: NDArray[np.float64], stretch: Stretch) -> tuple[float, float]:
    if stretch == "zscale" and len(values) >= 5:
        from astropy.visualization import ZScaleInterval

        low, high = ZScaleInterval().get_limits(values)
        if high - low > 1e-9 * max(abs(high), np.ptp(values)):  # a mask is mostly one value
            return low, high
    return values.min(), values.max() if np.ptp(values) else values.min() + 1


def _asinh(values: NDArray[np.float64], finite: NDArray[np.bool_]) -> NDArray[np.float64]:
    """One stretch for all bands, from their sky upward, so that colours keep their ratios."""
    sky = [np.median(plane[good]) if good.any() else 0 for plane, good in zip(values, finite)]
    values = np.where(finite, values - np.array(sky)[:, None, None], 0)
    low, high = _limits(values[finite], "zscale")
    soft, brightness = (high - low) / 2, np.maximum(values.mean(0), 1e-300)
    top = np.arcsinh(max(brightness.max() / soft, 1))
    levels = values * np.where(brightness > 1e-300, np.arcsinh(brightness / soft) / brightness, 0)
    return levels / np.maximum(levels.max(0), top)
