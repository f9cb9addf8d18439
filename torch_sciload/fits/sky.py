"""Where images lie on the sky, by astropy's WCS: which covers an object, and whether two agree."""

import os
import threading
import warnings
from typing import Any

import numpy as np
from astropy.coordinates import SkyCoord, angular_separation
from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning
from astropy.wcs import WCS
from astropy.wcs.utils import wcs_to_celestial_frame

from ..core.errors import DataError, UsageError
from ..core.source import Source
from ..core.syscalls import Ints
from .hdus import Hdu
from .places import Floats

_LOOKUP_KEYWORDS = "CPDIS1", "CPDIS2", "D2IMDIS1", "D2IMDIS2", "AXISCORR"
_PROBES = np.linspace(0, 1, 9)

_lock = threading.Lock()  # all threads share the filters of warnings
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class Footprint:
    """The last two axes of an image, and their WCS.

    Attributes:
        wcs: None if those axes are not celestial.
        frame: None too if astropy knows no frame for them, as for the Sun's.
    """

    def __init__(self, hdu: Hdu, source: Source, shape: tuple[int, ...]) -> None:
        self.where, self.shape, self.frame = hdu.where, shape[-2:], None
        with _lock, warnings.catch_warnings(action="ignore", category=AstropyWarning):
            header = hdu.header()
            try:
                if any(keyword in header for keyword in _LOOKUP_KEYWORDS):
                    with fits.open(source.file(), memmap=False) as others:
                        wcs = _plane_wcs(header, others)
                else:
                    wcs = _plane_wcs(header, None) if len(shape) > 1 else WCS()
            except Exception as error:  # wcslib raises many kinds, MemoryError among them
                raise DataError(
                    f"{hdu.where}: astropy cannot use the WCS: {' '.join(str(error).split())} "
                    "Correct the header."
                ) from None
        self.wcs = wcs if wcs.has_celestial else None
        try:
            self.frame = self.wcs and wcs_to_celestial_frame(wcs)
        except ValueError:
            return

    def _probes(self) -> Floats:
        """Pixels spread over the image, edge to edge, as (2, N): x and y. The centre is midmost."""
        height, width = self.shape
        return np.reshape(np.meshgrid(_PROBES * width, _PROBES * height), (2, -1)) - 0.5

    def _world(self, xy: Floats) -> Floats:
        """Longitudes and latitudes, in degrees."""
        assert self.wcs is not None
        return np.array(self.wcs.all_pix2world(*xy, 0))[[self.wcs.wcs.lng, self.wcs.wcs.lat]]

    def _pixels(self, world: Floats) -> Floats:
        assert self.wcs is not None
        ordered = world[[self.wcs.wcs.lng, self.wcs.wcs.lat]]
        with np.errstate(all="ignore"):  # far outside the image, distortions diverge
            return np.array(self.wcs.all_world2pix(*ordered, 0, quiet=True))

    def circle(self, frame: Any = "icrs") -> tuple[Floats, float]:
        """The centre, as a unit vector in ``frame``, and an angle that holds all the image."""
        if self.frame is None:
            raise DataError(
                f"{self.where}: the last two axes have no celestial WCS that astropy knows. Add "
                "one, select an HDU that has one, or give positions in pixels."
            )
        world = self._world(self._probes())
        if not np.isfinite(world).all():  # such as a map of the whole sky
            return np.array([0.0, 0, 1]), np.pi
        middle = world.shape[1] // 2
        reach = angular_separation(*np.radians(world), *np.radians(world[:, middle])).max()
        center = SkyCoord(*world[:, middle], unit="deg", frame=self.frame).transform_to(frame)
        return _vectors(_degrees(center)), min(1.1 * reach, np.pi)

    def pixels_yx(self, positions: SkyCoord) -> Floats:
        """0-based ``(N, 2)`` pixel positions; NaN for those that the WCS does not lead back to."""
        world = _degrees(positions.transform_to(self.frame))
        xy = self._pixels(world)
        with np.errstate(all="ignore"):
            back, beside = np.radians(self._world(xy)), np.radians(self._world(xy + 0.25))
            true = angular_separation(*back, *np.radians(world)) < angular_separation(
                *back, *beside
            )
            true |= np.isnan(beside[0]) & ~np.isnan(back[0])
        return np.where(true, xy, np.nan)[::-1].T

    def offset(self, other: "Footprint") -> float:
        """The most pixels by which a place on the sky differs in the two. 0 if one has no WCS."""
        if self.wcs is None or other.wcs is None:
            return 0
        xy = self._probes()
        world = self._world(xy)
        xy, world = xy[:, np.isfinite(world[0])], world[:, np.isfinite(world[0])]
        if not xy.size:
            return 0
        if self.frame is not None and other.frame is not None:
            places = SkyCoord(*world, unit="deg", frame=self.frame)
            world = _degrees(places.transform_to(other.frame))
        gaps = np.hypot(*(other._pixels(world) - xy))
        return float(np.nan_to_num(gaps, nan=np.inf).max())


class SkyMatcher:
    """Finds the mosaic that covers each object best, being shown the mosaics one at a time.

    The best holds most of the object's cutout, and among equals has it farthest from an edge.

    Attributes:
        mosaics: For each object, the best mosaic so far, or -1.
        centers_yx: ``(N, 2)``: its 0-based position there.
    """

    def __init__(self, positions: SkyCoord, size: tuple[int, ...]) -> None:
        self._positions, self._half = positions, np.divide(size, 2)
        vectors = _vectors(_degrees(positions))
        self._order = vectors[2].argsort()  # by latitude, with NaN last
        self._vectors = vectors[:, self._order]
        self._grids: dict[tuple[float, ...], str] = {}
        self._scores = np.full((2, len(positions)), -1.0)
        self.mosaics = np.full(len(positions), -1)
        self.centers_yx = np.zeros((len(positions), 2))

    def add(self, number: int, footprint: Footprint) -> None:
        """Give this mosaic the objects that it covers better than any before it."""
        center, radius = footprint.circle(self._positions.frame.replicate_without_data())
        if not len(near := self._within(center, radius)):
            return
        grid = *center.round(11).tolist(), round(radius, 11), *footprint.shape
        if (other := self._grids.setdefault(grid, footprint.where)) != footprint.where:
            raise UsageError(
                f"{other} and {footprint.where} cover the same sky, so only their order could "
                "choose between them. If they are bands, give bands=[...]. Otherwise leave one "
                "out of files, as with a glob like 'survey/*image*'."
            )
        centers = footprint.pixels_yx(self._positions[near])
        before, after = centers + 0.5, np.array(footprint.shape) - 0.5 - centers
        held = (np.minimum(before, self._half) + np.minimum(after, self._half)).prod(1)
        margin = np.minimum(before, after).min(1)
        best_held, best_margin = self._scores[:, near]
        better = (margin >= 0) & ((held > best_held) | (held == best_held) & (margin > best_margin))
        won = near[better]
        self.mosaics[won], self.centers_yx[won] = number, centers[better]
        self._scores[:, won] = held[better], margin[better]

    def _within(self, center: Floats, radius: float) -> Ints:
        latitude = np.arcsin(center[2].clip(-1, 1))
        limits = np.sin(np.clip([latitude - radius, latitude + radius], -np.pi / 2, np.pi / 2))
        strip = slice(*self._vectors[2].searchsorted(np.add(limits, [-1e-12, 1e-12])))
        return self._order[strip][center @ self._vectors[:, strip] >= np.cos(radius) - 1e-14]


def _plane_wcs(header: fits.Header, others: fits.HDUList | None) -> WCS:
    try:
        wcs = WCS(header, others, naxis=2)  # the only way for a cube with distortions
    except ValueError:  # it picks the axes before it mends units such as DEGREE
        wcs = WCS(header, others).sub(2)
    wcs.wcs.set()
    return wcs


def _degrees(positions: SkyCoord) -> Floats:
    angles = positions.represent_as("unitspherical")
    return np.array([angles.lon.degree, angles.lat.degree], np.float64)


def _vectors(degrees: Floats) -> Floats:
    lon, lat = np.radians(degrees)
    return np.array([np.cos(lon) * np.cos(lat), np.sin(lon) * np.cos(lat), np.sin(lat)])
