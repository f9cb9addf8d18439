"""Cutouts by pixel position equal astropy's `Cutout2D` on the fully decoded image."""

import gzip
import os
import pickle
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from astropy.io import fits
from astropy.nddata import Cutout2D
from astropy.nddata.utils import extract_array
from torch.utils.data import DataLoader

import torch_sciload as sl
from torch_sciload.core import mapped, spans

STORAGE = {
    "plain": None,
    "rice rows": {"compression_type": "RICE_1"},
    "rice squares": {"compression_type": "RICE_1", "tile_shape": (16, 20)},
    "gzip": {"compression_type": "GZIP_2", "tile_shape": (7, 32)},
    "hcompress": {"compression_type": "HCOMPRESS_1", "tile_shape": (25, 35)},
}


def write(path, shape=(50, 70), dtype="f4", storage=None, seed=0):
    """Write noise, and return it as astropy reads it back."""
    data = np.random.default_rng(seed).normal(100, 12, shape).astype(dtype)
    hdu = fits.PrimaryHDU(data) if storage is None else fits.CompImageHDU(data, **storage)
    hdu.writeto(path, overwrite=True)
    data = fits.getdata(path, memmap=False)
    return data.astype(data.dtype.newbyteorder("="))


def cut(data, centers, size, fill=np.nan):
    return np.stack(
        [Cutout2D(data, c[::-1], size, mode="partial", fill_value=fill).data for c in centers]
    )


def everything(dataset, **options):
    (batch,) = DataLoader(dataset, len(dataset), **options)
    return {name: values.numpy() for name, values in batch.items()}


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", "i4", "f4", "f8"])
def test_cutouts_equal_cutout2d_inside_and_at_every_edge(tmp_path, storage, dtype):
    data = write(tmp_path / "a.fits", dtype=dtype, storage=STORAGE[storage])
    rng = np.random.default_rng(1)
    for size in (1, 1), (8, 8), (9, 14), (5, 70), (64, 81):
        centers = rng.uniform(-0.49, 0.49 + np.subtract(data.shape, 1), (40, 2))
        centers[:20] = (centers[:20] * 2).round().clip(0, 97) / 2  # where rounding is decided
        dataset = sl.FitsCutoutDataset(
            tmp_path / "a.fits", size, centers_yx=centers, integer_fill=7, valid=True
        )
        batch, fill = everything(dataset), np.nan if dtype[0] == "f" else 7
        np.testing.assert_array_equal(batch["image"], cut(data, centers, size, fill), strict=True)
        inside = cut(np.ones(data.shape), centers, size, 0) == 1
        np.testing.assert_array_equal(batch["valid"], inside, strict=True)
        np.testing.assert_array_equal(dataset[-1]["image"], batch["image"][-1])


def test_the_corpus_matches_astropy(corpus):
    names = ["m13_rice", "m13_plio", "m13_hcomp", "scale", "rice_dither2", "CFHTLS", "frame-r"]
    for name in [*names, "dss.14", "Npix132", "rice_nodither_fallback"]:
        (path,) = (corpus / "fits").glob(f"*__{name}*")
        data = fits.getdata(path, memmap=False)
        centers = np.random.default_rng(0).uniform(0, np.subtract(data.shape, 1), (20, 2))
        expected = cut(data, centers, 13, np.nan if data.dtype.kind == "f" else 0)
        batch = everything(sl.FitsCutoutDataset(path, 13, centers_yx=centers))
        np.testing.assert_array_equal(batch["image"], expected, err_msg=name)


@pytest.mark.parametrize("storage", [None, {}, {"tile_shape": (2, 16, 16)}])
def test_a_cube_comes_whole_or_is_cut_along_three_axes(tmp_path, storage):
    data = write(tmp_path / "a.fits", (5, 30, 40), storage=storage)
    centers = np.array([[0, 1, 38], [2, 15, 20], [4.2, 29, 0]])
    whole = everything(sl.FitsCutoutDataset(tmp_path, (6, 9), centers_yx=centers[:, 1:]))
    expected = np.stack([cut(plane, centers[:, 1:], (6, 9)) for plane in data], 1)
    np.testing.assert_array_equal(whole["image"], expected, strict=True)
    boxes = everything(sl.FitsCutoutDataset(tmp_path, (3, 6, 9), centers_yx=centers))
    np.testing.assert_array_equal(
        boxes["image"], [extract_array(data, (3, 6, 9), c) for c in centers]
    )


@pytest.mark.parametrize(("stride", "count"), [(16, 4 * 5 + 2), ((8, 16), 6 * 5 + 2 * 1), (99, 2)])
def test_provenance_puts_a_grid_back_on_its_mosaics(tmp_path, stride, count):
    shapes = (50, 70), (20, 10)
    mosaics = [write(tmp_path / f"{k}.fits", shape, seed=k) for k, shape in enumerate(shapes)]
    dataset = sl.FitsCutoutDataset(tmp_path, 16, stride=stride, provenance=True, channel_axis=True)
    assert len(dataset) == count
    rebuilt = np.full((2, 100, 100), np.nan, np.float32)
    for sample in dataset:
        y, x = sample["corner_yx"]
        rebuilt[sample["file"], y : y + 16, x : x + 16] = sample["image"][0]
    reach = 16 if stride == 99 else 100
    for canvas, data in zip(rebuilt, mosaics):
        part = data[:reach, :reach]
        np.testing.assert_array_equal(canvas[: len(part), : part.shape[1]], part)
        assert np.isfinite(canvas).sum() == part.size


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}])
def test_each_mosaic_has_its_centres_and_each_output_its_fill(tmp_path, options):
    expected, centers = [], [[[0, 0], [9, 9]], [], [[4, 19]]]
    for k, own in enumerate(centers):
        image, mask = np.arange(200.0).reshape(10, 20) + k, np.full((10, 20), k, np.uint16)
        fits.HDUList([fits.PrimaryHDU(image), fits.ImageHDU(mask)]).writeto(tmp_path / f"{k}.fits")
        expected += [(cut(image, [c], 4)[0], cut(mask, [c], 4, 65535)[0]) for c in own]
    dataset = sl.FitsCutoutDataset(
        sorted(tmp_path.iterdir()), 4, hdus={"image": 0, "mask": 1}, centers_yx=centers,
        integer_fill={"mask": 65535}, threads=2,
    )  # fmt: skip
    batch = everything(pickle.loads(pickle.dumps(dataset)), **options)
    for name, values in zip(["image", "mask"], zip(*expected)):
        np.testing.assert_array_equal(batch[name], np.stack(values), strict=True)
    assert dataset.origin(2).endswith("2.fits, cutout from (2, 17), row 2")


def test_integers_read_as_floats_are_nan_beyond_an_edge(tmp_path):
    data = write(tmp_path / "a.fits", dtype="u2")
    dataset = sl.FitsCutoutDataset(tmp_path, 6, centers_yx=[[0, 0], [9, 9]], dtype=torch.float32)
    expected = cut(data.astype("f4"), [[0, 0], [9, 9]], 6)
    np.testing.assert_array_equal(everything(dataset)["image"], expected, strict=True)


@pytest.mark.parametrize("origin", [0, 1])
def test_pixel_columns_count_from_their_stated_origin(tmp_path, origin):
    a, b = (write(tmp_path / f"{name}.fits", seed=seed) for seed, name in enumerate("ab"))
    catalog = {"X": np.add([3, 60], origin), "Y": np.add([40, 5], origin), "tile": ["b", "a.fits"]}
    coords = {"x": "X", "y": "Y", "origin": origin, "file": "tile"}
    dataset = sl.FitsCutoutDataset(tmp_path, 1, catalog=catalog, coords=coords)
    assert everything(dataset)["image"].ravel().tolist() == [b[40, 3], a[5, 60]]


def test_positions_off_the_mosaic_are_counted_or_dropped(tmp_path):
    write(tmp_path / "a.fits")
    centers = [[-9, 5], [5, 5], [np.nan, 5], [5, 1e300], [-1, 70]]
    with pytest.raises(sl.DataError, match=r"covers 3 of the 5 .*\[0, 2, 3\]"):
        sl.FitsCutoutDataset(tmp_path, 8, centers_yx=centers)
    dataset = sl.FitsCutoutDataset(tmp_path, 8, centers_yx=centers, drop_uncovered=True)
    assert (dataset.rows.tolist(), dataset.dropped.tolist()) == ([1, 4], [0, 2, 3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "one of centers_yx, stride or catalog"),
        ({"stride": 4, "centers_yx": [[1, 1]]}, "one of centers_yx"),
        ({"stride": 0}, "stride is 0"),
        ({"stride": 4, "size": 2.5}, "size is 2.5"),
        ({"stride": 4, "size": (2, 2, 2)}, "need 3 last axes"),
        ({"stride": 4, "size": 2**20}, "size is"),
        ({"stride": 4, "columns": ["z"]}, "Give catalog too"),
        ({"stride": 4, "integer_fill": np.nan}, "int16 output 'image' cannot hold"),
        ({"stride": 4, "integer_fill": {"mask": 1}}, "integer_fill names"),
        ({"centers_yx": [1, 2]}, r"one \(N, 2\) array"),
        ({"centers_yx": [[1, 2]], "catalog": {"z": [1, 2]}}, "2 rows for 1 centres"),
        ({"catalog": {"x": [1], "y": [1]}, "coords": ("x", "y")}, "state their origin"),
        ({"catalog": {"x": [1], "y": [1]}, "coords": {"x": "x", "y": "y"}}, "state their origin"),
        ({"catalog": {"ra": [1], "dec": [1]}}, "a.fits.*no celestial WCS"),
    ],
)
def test_bad_arguments_are_refused_with_a_remedy(tmp_path, options, message):
    write(tmp_path / "a.fits", dtype="i2")
    with pytest.raises(sl.SciloadError, match=message):
        sl.FitsCutoutDataset(tmp_path, **{"size": 4, **options})[-1]


@pytest.mark.parametrize("storage", ["rice rows", "rice squares"])
def test_neighbour_batches_touch_few_tiles(tmp_path, storage):
    write(tmp_path / "a.fits", (400, 400), "i2", STORAGE[storage])
    centers = np.random.default_rng(0).uniform(0, 399, (2000, 2))
    dataset = sl.FitsCutoutDataset(tmp_path, 1, centers_yx=centers)
    tiles = centers.round() // STORAGE[storage].get("tile_shape", (1, 400))
    batches = list(sl.NeighborBatchSampler(dataset, 50))
    assert sorted(index for batch in batches for index in batch) == list(range(2000))
    assert np.mean([len(np.unique(tiles[batch], axis=0)) for batch in batches]) < 16


def test_a_damaged_tile_fails_only_its_own_cutouts_in_every_epoch(tmp_path):
    data = write(path := tmp_path / "a.fits", (40, 40), "i2", {"tile_shape": (20, 20)})
    with fits.open(path, disable_image_compression=True) as file:
        start = file[1].fileinfo()["datLoc"]
    with open(path, "r+b") as file:
        file.seek(start + 4)  # where the first tile lies in the heap
        file.write(b"\x7f\xff\xff\xff")
    dataset = sl.FitsCutoutDataset(path, 20, stride=20, on_error="skip")
    for _ in range(3):
        expected = [data[:20, 20:], data[20:, :20], data[20:, 20:]]
        np.testing.assert_array_equal(everything(dataset)["image"], expected)
    assert dataset.skipped == [0]


def write_sparse(path, side):
    header = fits.PrimaryHDU(np.zeros((1, 1), np.float32)).header
    header.update(NAXIS1=side, NAXIS2=side)
    header.tofile(path)
    os.truncate(path, 2880 + 4 * side * side)


def test_memory_does_not_grow_with_the_mosaic(tmp_path):
    peaks = []
    for side in 1000, 1000, 100_000:  # the first warms up
        write_sparse(path := tmp_path / f"{len(peaks)}.fits", side)
        tracemalloc.start()
        dataset = sl.FitsCutoutDataset(path, 16, stride=16)
        chosen = np.random.default_rng(0).integers(0, len(dataset), 64).tolist()
        assert sl.collate(dataset.__getitems__(chosen))["image"].nansum() == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert len(dataset) == 6250**2
    assert peaks[2] < peaks[1] + 100_000


@pytest.mark.parametrize("storage", ["plain", "rice rows"])
class TestChangedFiles:
    @pytest.fixture
    def dataset(self, tmp_path, storage):
        """Two mosaics of 35 cutouts each, that have been read, and so may be kept decoded."""
        for name in "ab":
            write(tmp_path / f"{name}.fits", storage=STORAGE[storage])
            os.utime(tmp_path / f"{name}.fits", (1, 1))
        self.skipping = sl.FitsCutoutDataset(tmp_path, 10, stride=10, on_error="skip")
        dataset = sl.FitsCutoutDataset(tmp_path, 10, stride=10)
        for _ in range(2):
            everything(dataset), everything(self.skipping)
        return dataset

    @pytest.mark.parametrize("how", ["replaced", "rewritten"])
    def test_new_pixels_are_read(self, tmp_path, storage, dataset, how):
        data = write(tmp_path / "new", dtype="f8", storage=STORAGE[storage], seed=5)
        if how == "replaced":
            os.replace(tmp_path / "new", tmp_path / "a.fits")
        else:
            (tmp_path / "a.fits").write_bytes((tmp_path / "new").read_bytes())
        batch = next(iter(DataLoader(dataset, 7)))
        np.testing.assert_array_equal(np.hstack(batch["image"].numpy()), data[:10], strict=True)

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (os.remove, "cannot open"),
            (lambda path: os.truncate(path, 7000), "truncated"),
            (lambda path: write(path, (70, 50)), "shape or WCS has changed"),
        ],
    )
    def test_a_lost_mosaic_raises_or_is_skipped(self, tmp_path, dataset, change, message):
        change(tmp_path / "a.fits")
        with pytest.raises(sl.DataError, match=f"a.fits.*{message}"):
            everything(dataset)
        kept = everything(self.skipping)["image"]
        np.testing.assert_array_equal(kept[-35:], [dataset[k]["image"] for k in range(35, 70)])
        assert len(kept) + len(self.skipping.skipped) == 70
        assert 34 in self.skipping.skipped


def test_a_mosaic_that_is_bad_from_the_start_raises_or_is_skipped(tmp_path):
    write(tmp_path / "a.fits")
    (tmp_path / "b.fits").write_bytes(b"not FITS")
    files, centers = sorted(tmp_path.iterdir()), [[[5, 5]], [[5, 5]]]
    with pytest.raises(sl.DataError, match="b.fits"):
        sl.FitsCutoutDataset(files, 4, centers_yx=centers)
    dataset = sl.FitsCutoutDataset(files, 4, centers_yx=centers, on_error="skip")
    assert (len(everything(dataset)["image"]), dataset.skipped) == (1, [1])


REWRITER = """
import sys, time
from pathlib import Path
target, *versions = map(Path, sys.argv[1:])
for content in [version.read_bytes() for version in versions] * 100_000:
    target.write_bytes(content)
    time.sleep(0.012)
"""


@pytest.mark.parametrize("kind", [fits.PrimaryHDU, fits.CompImageHDU])
def test_a_mosaic_rewritten_during_reads_never_gives_a_mix(tmp_path, kind):
    paths = [tmp_path / f"{value}.fits" for value in range(3)]
    for value, path in enumerate(paths):
        kind(np.full((512, 512), value or 1, np.int32)).writeto(path)
    dataset, seen = sl.FitsCutoutDataset(paths[0], 32, stride=32), []
    everything(dataset)
    with subprocess.Popen([sys.executable, "-S", "-c", REWRITER, *paths]) as writer:
        try:
            while (len(seen) < 300 or 2 not in seen) and writer.poll() is None:
                try:
                    image = everything(dataset)["image"]
                except sl.DataError:
                    continue
                assert image.min() == image.max()
                seen.append(image.min())
        finally:
            writer.kill()
    assert set(seen) == {1, 2}


@pytest.mark.parametrize(("module", "kernel"), [(spans, "_read"), (mapped, "_copy")])
def test_a_mosaic_truncated_in_the_middle_of_a_copy_is_an_error(
    tmp_path, monkeypatch, module, kernel
):
    copy, path = getattr(module, kernel), tmp_path / "a.fits"
    size = 64 if module is spans else (2048, 64)  # one that overhangs goes the general way

    def truncate_and_copy(*arguments):
        os.truncate(path, 3000)
        return copy(*arguments)

    for threads in 1, 2:
        write(path, (1024, 1024))
        everything(dataset := sl.FitsCutoutDataset(path, size, stride=size, threads=threads))
        assert dataset.files.maps.mappings
        with monkeypatch.context() as patch:
            patch.setattr(module, kernel, truncate_and_copy)
            with pytest.raises(sl.DataError, match="a.fits.*(changed|truncated)"):
                everything(dataset)
        data = write(path, (1024, 1024), seed=1)
        np.testing.assert_array_equal(dataset[-1]["image"][:1024][-64:], data[-64:, -64:])


def test_a_cutout_that_overhangs_its_mosaic_on_one_side_only_is_filled(tmp_path):
    data = write(tmp_path / "a.fits", (5, 5))
    dataset = sl.FitsCutoutDataset(tmp_path, 7, centers_yx=[[1, 1]])
    np.testing.assert_array_equal(everything(dataset)["image"], cut(data, [[1, 1]], 7))


@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_mosaics_that_are_stored_in_every_way_share_a_batch(tmp_path, dtype):
    rng, centers, expected = np.random.default_rng(0), [], []
    for k, shape in enumerate([(30, 40), (9, 9), (20, 6), (31, 33), (25, 25), (12, 50)]):
        data = write(path := tmp_path / f"{k}.fits", shape, "u2", {} if k == 3 else None, k)
        if k == 4:
            path.write_bytes(gzip.compress(path.read_bytes()))
        centers.append(rng.uniform(0, np.subtract(shape, 1), (30, 2)))
        values, fill = (data, 7) if dtype is None else (data.astype("f4"), np.nan)
        expected += zip(
            cut(values, centers[-1], 9, fill), cut(data * 0 + 1, centers[-1], 9, 0) == 1
        )
    dataset = sl.FitsCutoutDataset(
        tmp_path, 9, centers_yx=centers, dtype=dtype, integer_fill=7, valid=True
    )
    for own in dataset, dataset, pickle.loads(pickle.dumps(dataset)):
        for indices in rng.permutation(180).reshape(9, 20).tolist():
            batch = sl.collate(own.__getitems__(indices))
            for name, values in zip(["image", "valid"], zip(*(expected[k] for k in indices))):
                np.testing.assert_array_equal(batch[name].numpy(), np.stack(values), strict=True)


def test_other_bus_errors_still_end_the_process(tmp_path):
    write(tmp_path / "a.fits")
    program = f"""
import os, numpy as np, torch_sciload as sl
sl.FitsCutoutDataset(path := {str(tmp_path / "a.fits")!r}, 16, stride=16)[0]
pixels = np.memmap(path, mode="r")
os.truncate(path, 0)
pixels.sum()
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGBUS


def test_centres_are_not_matched_to_mosaics_that_a_search_miscounts(tmp_path):
    files, centers = [tmp_path / f"m{number}.fits" for number in (9, 10)], [[[0, 0]], [[1, 1]]]
    for number, path in enumerate(files):
        fits.writeto(path, np.arange(4.0).reshape(2, 2) + 10 * number)
    with pytest.raises(sl.UsageError, match="m10.fits before .*m9.fits"):
        sl.FitsCutoutDataset(tmp_path, 1, centers_yx=centers)
    dataset = sl.FitsCutoutDataset(files, 1, centers_yx=centers)
    assert [sample["image"].item() for sample in dataset] == [0, 13]


def test_a_scaled_mosaic_gives_the_same_values_once_it_is_kept(tmp_path):
    hdu = fits.PrimaryHDU(np.random.default_rng(0).normal(100, 12, (30, 40)))
    hdu.scale("int16", bscale=0.01, bzero=100)
    hdu.writeto(tmp_path / "a.fits")
    centers = np.random.default_rng(1).uniform(0, 29, (40, 2))
    dataset = sl.FitsCutoutDataset(tmp_path, 8, centers_yx=centers)
    expected = cut(fits.getdata(tmp_path / "a.fits"), centers, 8)
    for _ in range(3):
        np.testing.assert_array_equal(everything(dataset)["image"], expected, strict=True)
