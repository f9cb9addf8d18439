"""Small made-up surveys of stars and galaxies, for the demo, the docs and tests."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS
from numpy.typing import NDArray

BANDS = ("g", "r", "i")
KINDS = ("galaxy", "star")

_SKY_SIGMA = 12.0
_SEEING = 1.6  # a star's sigma, in pixels
_PIXEL_DEGREES = 0.2 / 3600
_RADIUS = 24  # of the patch of a mosaic that one object lights


def _light(rng: np.random.Generator, kind: str, size: int, y: float, x: float) -> NDArray[Any]:
    """``(size, size)``: an object of peak 1 at ``(y, x)``."""
    dy, dx = np.arange(size)[:, None] - y, np.arange(size) - x
    if kind == "star":
        return np.exp(-(dy**2 + dx**2) / (2 * _SEEING**2))
    angle, squash, scale = rng.uniform(0, np.pi), rng.uniform(0.35, 1), rng.uniform(2, 4.5)
    along, across = dx * np.cos(angle) + dy * np.sin(angle), dy * np.cos(angle) - dx * np.sin(angle)
    radius = np.sqrt(along**2 + (across / squash) ** 2 + 1)
    return np.exp((1 - radius) / scale)


def _peak(rng: np.random.Generator) -> float:
    return _SKY_SIGMA * 10 ** rng.uniform(0.9, 2)


def write_stamps(
    folder: str | os.PathLike[str], count: int = 64, *, size: int = 64, seed: int = 0
) -> Path:
    """Write ``stamp_00000.fits`` and so on, one object a file, and return the folder.

    The primary header has OBJID, CLASS ("galaxy" or "star") and REDSHIFT (0 for a star). HDU
    SCI is ``(size, size)`` float32. HDU DQ is uint16: 0, or 32768 on a few bad pixels.
    ``catalog.csv`` has the columns file, id, kind and redshift.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    rng, rows = np.random.default_rng(seed), []
    primary = fits.PrimaryHDU()
    for number in range(count):
        kind = KINDS[number % 2]
        redshift = 0.0 if kind == "star" else round(rng.uniform(0.05, 1.2), 4)
        y, x = (size - 1) / 2 + rng.uniform(-2, 2, 2)
        image = _peak(rng) * _light(rng, kind, size, y, x) + rng.normal(0, _SKY_SIGMA, (size, size))
        flags = np.where(rng.random((size, size)) < 0.002, 32768, 0).astype(np.uint16)
        primary.header.update(OBJID=number, CLASS=kind, REDSHIFT=redshift)
        science = fits.ImageHDU(image.astype(np.float32), name="SCI")
        name = f"stamp_{number:05}.fits"
        hdus = fits.HDUList([primary, science, fits.ImageHDU(flags, name="DQ")])
        hdus.writeto(folder / name, output_verify="ignore", overwrite=True)
        rows.append((name, number, kind, redshift))
    catalog = Table(rows=rows or None, names=["file", "id", "kind", "redshift"])
    catalog.write(folder / "catalog.csv", overwrite=True)
    return folder


def write_mosaics(
    folder: str | os.PathLike[str],
    fields: int = 2,
    *,
    size: int = 512,
    objects: int = 64,
    seed: int = 0,
) -> Path:
    """Write ``field0_g.fits.fz`` and so on, for the bands g, r and i, and return the folder.

    HDU 1, named SCI, is a ``(size, size)`` float32 image in Rice tiles, with a TAN WCS, the
    keyword FILTER and some patches of NaN. A field's bands share one pixel grid, and fields do not
    overlap. ``catalog.csv`` lists the ``objects`` of every field: id, ra and dec in degrees, and
    kind ("galaxy" or "star").
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    rng, rows = np.random.default_rng(seed), list[tuple[int, float, float, str]]()
    for field in range(fields):
        wcs = WCS(naxis=2)
        wcs.wcs.ctype, wcs.wcs.radesys = ["RA---TAN", "DEC--TAN"], "ICRS"
        wcs.wcs.crval = [150 + 1.1 * field * size * _PIXEL_DEGREES, 2]
        wcs.wcs.crpix, wcs.wcs.cdelt = [(size + 1) / 2] * 2, [-_PIXEL_DEGREES, _PIXEL_DEGREES]
        padded = rng.normal(0, _SKY_SIGMA, (len(BANDS), size + 2 * _RADIUS, size + 2 * _RADIUS))
        for number, (y, x) in enumerate(_scatter(rng, objects, size)):
            kind = KINDS[number % 2]
            redness = rng.normal(0.35 if kind == "galaxy" else -0.05, 0.25)
            peaks = _peak(rng) * np.exp(redness * np.array([-1, 0, 1]))
            light = _light(rng, kind, 2 * _RADIUS + 1, _RADIUS + y % 1, _RADIUS + x % 1)
            patch = padded[:, int(y) :, int(x) :][:, : len(light), : len(light)]
            patch += peaks[:, None, None] * light
            ra, dec = wcs.pixel_to_world_values(x, y)
            rows.append((len(rows), float(ra), float(dec), kind))
        images = padded[:, _RADIUS:-_RADIUS, _RADIUS:-_RADIUS].astype(np.float32)
        for band, image in zip(BANDS, images):
            for y, x in rng.integers(0, size, (max(1, size**2 // 30_000), 2)):
                image[y : y + 3, x : x + 12] = np.nan
            header = wcs.to_header()
            header["FILTER"] = band
            hdu = fits.CompImageHDU(
                image, header, "SCI", compression_type="RICE_1", quantize_method=1, dither_seed=1
            )
            hdu.writeto(folder / f"field{field}_{band}.fits.fz", overwrite=True)
    catalog = Table(rows=rows or None, names=["id", "ra", "dec", "kind"])
    catalog.write(folder / "catalog.csv", overwrite=True)
    return folder


def _scatter(rng: np.random.Generator, count: int, size: int) -> NDArray[np.float64]:
    """``(count, 2)`` positions, each in its own cell of a grid, so that objects seldom blend."""
    side = max(1, int(np.ceil(count**0.5)))
    cells = np.stack(np.divmod(rng.permutation(side * side)[:count], side), 1)
    return (cells + rng.uniform(0.25, 0.75, (count, 2))) * (size - 1) / side
