"""A catalogue's positions: what ``coords`` names, as pixels or as places on the sky."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from astropy import units
from astropy.coordinates import SkyCoord
from numpy.typing import NDArray

from ..core.errors import DataError, UsageError
from .catalog import Catalog

CoordsLike = str | Sequence[str] | Mapping[str, Any]

_FORMS = (
    "Give coords as ('ra', 'dec'), {'ra': column, 'dec': column}, {'l': column, 'b': column}, "
    "the name of a SkyCoord column, or for pixels {'x': column, 'y': column, 'origin': 0 or 1}."
)
_RA = re.compile(r"(.*[_ .]|target|obj|plug)?(ra|alpha(win)?|right.?ascension)(?![^_ (\[]).*", re.I)
_DEC = re.compile(
    r"(.*[_ .]|target|obj|plug)?(de[cl]*|delta(win)?|declination)(?![^_ .(\[]).*", re.I
)
_PLAIN_RA = "ra", "alpha", "rightascension"
_PLAIN_DEC = "de", "dec", "decl", "delta", "declination"
_EPOCH = re.compile(r"_?(j?2000|deg(rees)?|icrs|mean|stack)", re.I)
_OLD_EQUINOX = re.compile(r"(?<!\d)19[05]0(?!\d)|fk4", re.I)
_UNIT_IN_NAME = re.compile(r"(?<![a-z])(hrs?|hours?|rad|radians?)(?![a-z])", re.I)
_UNITS = {"degrees": "deg", "radians": "rad"} | dict.fromkeys(
    ["h", "hr", "hrs", "hour", "hours"], "hourangle"
)
_SEXAGESIMAL = re.compile(r"([-+]?)(\d+)([ :hd°]) *([0-5]?\d)[ :m'] *([0-6]?\d(?:\.\d*)?)[s\"]?")


class Pixels(NamedTuple):
    """0-based ``(N, 2)`` positions, NaN where missing, and the column that names their mosaics."""

    centers_yx: NDArray[np.float64]
    file_column: str | None


def positions_of(catalog: Catalog, coords: CoordsLike | None) -> Pixels | SkyCoord:
    """The position of every row. Without ``coords``, plainly named sky columns are looked for."""
    coords = _guess(catalog) if coords is None else coords
    if not isinstance(coords, Sequence | Mapping):
        raise UsageError(f"coords names columns. Give positions themselves as catalog. {_FORMS}")
    if isinstance(coords, str):
        if not hasattr(column := catalog.raw(coords), "transform_to"):
            raise UsageError(f"{catalog.where}: {coords!r} is not a SkyCoord column. {_FORMS}")
        return SkyCoord(column)
    if [str(name).lower() for name in coords] in (["l", "b"], ["glon", "glat"]):
        coords = coords if isinstance(coords, Mapping) else dict(zip("lb", coords))
    elif not isinstance(coords, Mapping):
        if len(coords) != 2 or not (_names(_RA, coords[0]) and _names(_DEC, coords[1])):
            raise UsageError(
                f"coords is {coords!r}, which does not read as right ascension, then declination. "
                f"Say what the columns are; pixel columns must state their origin. {_FORMS}"
            )
        coords = dict(zip(("ra", "dec"), coords))
    if coords.keys() - {"file", "origin"} == {"x", "y"}:
        if coords.get("origin") not in (0, 1):
            raise UsageError(
                "Pixel coords must state their origin: 'origin': 0 if the first pixel's centre is "
                "0, as in NumPy, or 'origin': 1 if it is 1, as in FITS, DS9 and SExtractor."
            )
        centers = np.stack([_floats(catalog, coords[axis]) for axis in "yx"], 1)
        return Pixels(centers - coords["origin"], coords.get("file"))
    for frame, axes in ("icrs", ("ra", "dec")), ("galactic", ("l", "b")):
        if coords.keys() == set(axes):
            lon, lat = (_angles(catalog, coords[axis], axis == "ra") for axis in axes)
            if len(wrong := np.flatnonzero((abs(lat) > 90) | (abs(lon) > 360))):
                raise DataError(
                    f"{catalog.where}: {len(wrong):,} positions are not on the sky, the first "
                    f"being ({lon[wrong[0]]}, {lat[wrong[0]]}) degrees in row {wrong[0]}. Check "
                    "the order and units of coords, and leave missing positions empty."
                )
            return SkyCoord(lon, lat, unit="deg", frame=frame)
    raise UsageError(f"coords is {coords!r}. {_FORMS}")


def _names(axis: re.Pattern[str], name: Any) -> bool:
    return axis.fullmatch(_bare(name)) is not None


def _bare(name: Any) -> str:
    """A column's name less its epoch, and the stops of "R.A." and "Decl."."""
    return re.sub(r"(?i)r\. ?a\b\.?", "ra", _EPOCH.sub("", str(name))).strip(". ")


def _guess(catalog: Catalog) -> CoordsLike:
    plain = [re.sub(r"[_ .()\[\]]", "", _bare(name)).lower() for name in catalog.names]
    ra = [name for name, bare in zip(catalog.names, plain) if bare in _PLAIN_RA]
    dec = [name for name, bare in zip(catalog.names, plain) if bare in _PLAIN_DEC]
    if len(ra) == len(dec) == 1:
        return {"ra": ra[0], "dec": dec[0]}
    whole = [name for name in catalog.names if hasattr(catalog.raw(name), "transform_to")]
    if len(whole) == 1:
        return whole[0]
    raise UsageError(f"{catalog.where}: which of {catalog.names[:100]} are positions? {_FORMS}")


def _floats(catalog: Catalog, name: str) -> NDArray[np.float64]:
    column = catalog.column(name)
    if column.dtype.kind not in "iuf" or column.ndim != 1:
        raise DataError(
            f"{catalog.where}, column {name!r}: positions are numbers, but row 0 has "
            f"{column.data[0].tolist()!r}. Check coords."
        )
    return np.where(column.mask, np.nan, column.data.astype(np.float64))


def _angles(catalog: Catalog, name: str, hours: bool) -> NDArray[np.float64]:
    """Degrees, from numbers in the column's unit, or from text such as 12:30:45.6."""
    if _OLD_EQUINOX.search(str(name)):
        raise UsageError(
            f"{catalog.where}, column {name!r}: by its name it is not ICRS, as columns of angles "
            "must be. Give a SkyCoord column with its frame, such as frame='fk4'."
        )
    if (column := catalog.column(name)).dtype.kind == "U":
        degrees = np.full(len(column), np.nan)
        for row, text in zip(np.flatnonzero(~column.mask), column.compressed().tolist()):
            if not (parts := _SEXAGESIMAL.fullmatch(text.replace("\N{MINUS SIGN}", "-"))):
                raise DataError(
                    f"{catalog.where}, column {name!r}: row {row} has {text!r}. Give every angle "
                    "in degrees, or every one like 12:30:45.6."
                )
            value = int(parts[2]) + int(parts[4]) / 60 + float(parts[5]) / 3600
            value *= 15 if parts[3] == "h" or (hours and parts[3] in " :") else 1
            degrees[row] = -value if parts[1] == "-" else value
        return degrees
    named = _UNIT_IN_NAME.search(str(name))
    unit = str(getattr(catalog.raw(name), "unit", None) or (named[0] if named else "deg")).lower()
    unit = _UNITS.get(unit, unit)
    try:
        return _floats(catalog, name) * units.Unit(unit).to("deg")
    except ValueError:
        raise UsageError(
            f"{catalog.where}, column {name!r}: its unit, {unit!r}, is not an angle. Pixel "
            f"columns must state their origin. {_FORMS}"
        ) from None
