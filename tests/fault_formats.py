"""Every way of storing pixels, behind one interface, so that each fault is tried on them all."""

import gzip
import io
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import tifffile
from astropy.io import fits
from PIL import Image

import torch_sciload as sl

SUFFIXES = {
    "fits": ".fits",
    "rice": ".fits.fz",
    "gzip tiles": ".fits.fz",
    "hcompress": ".fits.fz",
    "gzip file": ".fits.gz",
    "cutouts": ".fits",
    "rice cutouts": ".fits.fz",
    "table rows": ".fits",
    "table heap": ".fits",
    "hdf5 rows": ".h5",
    "hdf5 chunks": ".h5",
    "hdf5 groups": ".h5",
    "hdf5 filter": ".h5",  # decoded by h5py
    "jag": ".hdf5",
    "png": ".png",
    "tiff": ".tif",
}
ALGORITHMS = {"gzip tiles": "GZIP_2", "hcompress": "HCOMPRESS_1"}
FORMATS = list(SUFFIXES)
MAIN = ["fits", "rice", "cutouts", "hdf5 rows", "png"]  # for tests that start processes


@dataclass
class Archive:
    """``count`` files of a format. A file holds one sample, or two if the format allows."""

    kind: str
    folder: Path
    count: int = 6
    side: int = 192  # batches of this size come from the pool of reused buffers
    write: bool = True  # False if the files are there already

    def __post_init__(self):
        self.per_file = 1 + any(word in self.kind for word in ("hdf5", "jag", "table", "cutouts"))
        self.paths = [self.folder / f"f{k}{SUFFIXES[self.kind]}" for k in range(self.count)]
        for number, path in enumerate(self.paths * self.write):
            path.write_bytes(self.encode(number))

    def pixels(self, number, version):
        rng = np.random.default_rng([number, version])
        return rng.integers(0, 2**16, (self.side, self.side), np.uint16)

    def expected(self, index, version=0):
        number, part = divmod(index, self.per_file)
        sample = np.split(self.pixels(number, version), self.per_file)[part]
        if "cutouts" in self.kind:
            return sample[:, : self.side // 2]
        shapes = {"table heap": [-1], "jag": [1, 1, *sample.shape]}
        shapes["png"] = shapes["tiff"] = [1, *sample.shape]
        return sample.reshape(shapes.get(self.kind, sample.shape))

    def encode(self, number, version=0, moved=False):
        """A file's bytes. ``moved`` puts more metadata before the pixels."""
        pixels, out = self.pixels(number, version), io.BytesIO()
        halves = np.stack(np.split(pixels, 2))
        if self.kind == "png":
            Image.fromarray(pixels).save(out, "PNG", compress_level=int(moved))
        elif self.kind == "tiff":
            tifffile.imwrite(out, pixels, description="x" * (1 + 3000 * moved))
        elif self.kind.startswith(("hdf5", "jag")):
            with h5py.File(out, "w", userblock_size=4096 * moved) as file:
                if self.kind == "hdf5 groups":
                    file["a/image"], file["b/image"] = halves
                elif self.kind == "jag":
                    for name, half in zip("ab", halves):
                        file[f"{name}/outputs/images/view/0.0/emi"] = half.astype("f4").ravel()
                else:
                    chunks = {"chunks": (1, *halves.shape[1:])}
                    layouts = {"hdf5 chunks": chunks | {"compression": "gzip"}, "hdf5 rows": {}}
                    layout = layouts.get(self.kind, chunks | {"scaleoffset": 0})
                    file.create_dataset("image", data=halves, **layout)
        else:
            header = fits.Header([("COMMENT", "more")] * 80 * moved)
            if self.kind == "table rows":
                rows = np.zeros(2, [("image", np.uint16, halves.shape[1:])])
                rows["image"] = halves
                hdu = fits.BinTableHDU(rows, header)
            elif self.kind == "table heap":
                column = fits.Column(
                    "image", "PJ()", array=list(halves.reshape(2, -1).astype("i4"))
                )
                hdu = fits.BinTableHDU.from_columns([column], header)
            elif SUFFIXES[self.kind] == ".fits.fz":
                algorithm = ALGORITHMS.get(self.kind, "RICE_1")
                shape = (self.side // 4, self.side)
                hdu = fits.CompImageHDU(
                    pixels, header, compression_type=algorithm, tile_shape=shape
                )
            else:
                hdu = fits.ImageHDU(pixels, header)
            fits.HDUList([fits.PrimaryHDU(), hdu]).writeto(out)
        return gzip.compress(out.getvalue(), 1) if self.kind == "gzip file" else out.getvalue()

    def open(self, **options):
        if self.kind in ("png", "tiff"):
            return sl.ImageDataset(self.paths, color="any", **options)
        if self.kind.startswith("hdf5"):
            samples = "groups" if self.kind == "hdf5 groups" else "rows"
            return sl.Hdf5Dataset(self.paths, {"image": "image"}, samples=samples, **options)
        if self.kind == "jag":
            options |= {"image_shape": (1, self.side // 2, self.side), "dtype": "uint16"}
            return sl.JagDataset(self.paths, scalars=[], inputs=[], **options)
        if self.kind.startswith("table"):
            return sl.FitsTableDataset(self.paths, ["image"], dtype="uint16", **options)
        if "cutouts" in self.kind:
            half = self.side // 2
            centers = [np.array([[0, 0], [half, 0]]) + (half - 1) / 2] * len(self.paths)
            return sl.FitsCutoutDataset(self.paths, half, centers_yx=centers, **options)
        return sl.FitsDataset(self.paths, **options)

    def samples_of(self, number):
        return list(range(number * self.per_file, (number + 1) * self.per_file))

    def verify(self, images, indices=None, version=0):
        """Assert that a batch holds exactly these samples; by default, all of them."""
        indices = range(self.count * self.per_file) if indices is None else indices
        expected = np.stack([self.expected(index, version) for index in indices])
        np.testing.assert_array_equal(np.asarray(images), expected, strict=True)


def image(outputs):
    """The pixels of a sample or a batch, whatever its format calls them."""
    return next(iter(outputs.values()))


def python(code, *args, before=(), **options):
    """Start a program that can import this module."""
    code = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n{textwrap.dedent(code)}"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*before, sys.executable, "-c", code, *map(str, args)]
    return subprocess.Popen(command, **pipes, **options)


def output_of(job):
    """What a program printed. It must succeed."""
    with job:
        try:
            output, errors = job.communicate(timeout=400)
        finally:
            job.kill()
    assert job.returncode == 0, errors
    return output


def epoch(loader):
    """All the images that a loader gives, in one array."""
    return np.concatenate([image(batch).numpy() for batch in loader])
