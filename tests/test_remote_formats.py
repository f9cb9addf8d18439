"""FITS, HDF5 and images over HTTP and S3, against astropy, h5py and the arrays that were saved."""

import gc
import os
import traceback
import types
from unittest import mock

import h5py
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from PIL import Image
from servers import bucket, examples, serving
from torch.utils.data import DataLoader

import torch_sciload as sl
from torch_sciload.core import stores
from torch_sciload.explore.synthetic import write_mosaics, write_stamps
from torch_sciload.explore.synthetic_jag import write_bundles

pytest.importorskip("aiohttp")

RNG = np.random.default_rng(0)
MOSAIC = RNG.integers(0, 4000, (1024, 1024), np.int16)
ROWS = RNG.random((256, 32, 32), np.float32)
PICTURES = RNG.integers(0, 256, (4, 120, 130, 3), np.uint8)
CENTERS = RNG.integers(16, 1000, (12, 2))


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(stores, "_FIRST_PAUSE_SECONDS", 0.001)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    write_stamps(folder / "stamps", 16, size=128)
    write_bundles(folder / "jag", 2, 3)
    fits.writeto(folder / "plain.fits", MOSAIC)
    fits.writeto(folder / "plain.fits.gz", MOSAIC)
    fits.CompImageHDU(MOSAIC, tile_shape=(64, 64)).writeto(folder / "rice.fits")
    Table({"row": ROWS}).write(folder / "table.fits")
    with h5py.File(folder / "rows.h5", "w") as file:
        file["plain"] = ROWS
        file.create_dataset("chunked", data=ROWS, chunks=(2, 32, 32), compression="gzip")
    for k, suffix in enumerate(["png", "tif", "bmp", "png"]):
        (folder / f"pictures/class{k // 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(PICTURES[k]).save(folder / f"pictures/class{k // 2}/{k}.{suffix}")
    return folder


@pytest.fixture(scope="module")
def s3(folder):
    with bucket("survey") as made:
        for path in filter(os.path.isfile, folder.rglob("*")):
            made.put(path.relative_to(folder), path.read_bytes())
        yield made


@pytest.fixture
def server(folder):
    with serving(folder) as server:
        yield server


@pytest.fixture(params=["http", "s3"])
def store(request):
    """A store whose URL or options hold a secret."""
    if request.param == "s3":
        return request.getfixturevalue("s3")
    url = request.getfixturevalue("server").url.replace("://", "://dummy-key:dummy-secret@")
    return types.SimpleNamespace(url=url, options={"headers": {"X-Key": "dummy-secret"}})


def whole(dataset, **options):
    (batch,) = DataLoader(dataset, len(dataset), **options)
    return {name: values.numpy() for name, values in batch.items()}


def cutouts(centers):
    return np.stack([MOSAIC[y - 16 : y + 16, x - 16 : x + 16] for y, x in centers])


def same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_folder_of_fits_files(store, folder, workers):
    outputs = {"image": "SCI", "mask": "DQ"}
    url, header = f"{store.url}/stamps", {"id": "OBJID"}
    dataset = sl.FitsDataset(url, outputs, header=header, storage_options=store.options)
    assert dataset[3]["id"] == 3  # so that a worker inherits open connections
    batch = whole(dataset, num_workers=workers)
    for name, hdu in outputs.items():
        paths = sorted(folder.glob("stamps/*.fits"))
        same(batch[name], np.stack([fits.getdata(path, hdu) for path in paths]))


@pytest.mark.parametrize("name", ["plain.fits", "plain.fits.gz", "rice.fits"])
def test_fits_images_and_cutouts(store, name):
    url, options = f"{store.url}/{name}", {"storage_options": store.options}
    same(sl.FitsDataset(url, **options)[0]["image"].numpy(), MOSAIC)
    dataset = sl.FitsCutoutDataset(url, 32, centers_yx=CENTERS, **options)
    same(whole(dataset)["image"], cutouts(CENTERS))


def test_fits_table_rows(store):
    dataset = sl.FitsTableDataset(f"{store.url}/table.fits", storage_options=store.options)
    same(sl.collate(dataset.__getitems__([200, 3, 77]))["row"].numpy(), ROWS[[200, 3, 77]])


@pytest.mark.parametrize("path", ["plain", "chunked"])
def test_hdf5_rows(store, path):
    dataset = sl.Hdf5Dataset(f"{store.url}/*.h5", {"row": path}, storage_options=store.options)
    same(sl.collate(dataset.__getitems__([200, 3, 77]))["row"].numpy(), ROWS[[200, 3, 77]])
    same(whole(dataset)["row"], ROWS)


def test_jag_bundles(store, folder):
    remote = whole(sl.JagDataset(f"{store.url}/jag", storage_options=store.options))
    for name, local in whole(sl.JagDataset(folder / "jag")).items():
        same(remote[name], local)


def test_images_with_class_folders(store):
    url = f"{store.url}/pictures"
    dataset = sl.ImageDataset(url, labels="folders", storage_options=store.options)
    batch = whole(dataset)
    same(batch["image"], PICTURES.transpose(0, 3, 1, 2))
    assert (batch["label"].tolist(), dataset.classes) == ([0, 0, 1, 1], ["class0", "class1"])


def test_a_spawned_worker_reads(s3):
    url = f"{s3.url}/rice.fits"
    dataset = sl.FitsCutoutDataset(url, 32, centers_yx=CENTERS, storage_options=s3.options)
    same(whole(dataset, num_workers=1, multiprocessing_context="spawn")["image"], cutouts(CENTERS))


def test_credentials_are_in_no_repr_error_or_index(store, cache_dir):
    options, texts = {"storage_options": store.options}, []
    for dataset in [
        sl.FitsDataset(f"{store.url}/stamps", **options),
        sl.FitsCutoutDataset(f"{store.url}/rice.fits", 512, stride=512, **options),
        sl.Hdf5Dataset(f"{store.url}/rows.h5", {"row": "chunked"}, **options),
        sl.JagDataset(f"{store.url}/jag", **options),
        sl.ImageDataset(f"{store.url}/pictures", **options),
    ]:
        texts += repr(dataset), dataset._repr_html_(), dataset.origin(0), str(list(dataset.files))
        texts.append(str(dataset.check()))
    for fail in [
        lambda: sl.FitsDataset(f"{store.url}/missing.fits", **options)[0],
        lambda: sl.FitsDataset(f"{store.url}/*.none", **options),
        lambda: sl.FitsDataset(f"{store.url}/plain.fits", "NONE", **options)[0],
        lambda: sl.Hdf5Dataset(f"{store.url}/rows.h5", {"row": "none"}, **options)[0],
        lambda: sl.Hdf5Dataset(f"{store.url}/plain.fits", {"row": "none"}, **options)[0],
        lambda: sl.ImageDataset(f"{store.url}/plain.fits", **options)[0],
    ]:
        with pytest.raises(sl.SciloadError) as caught:
            fail()
        texts += traceback.format_exception(caught.value)
    indexes = [path for path in cache_dir.rglob("*") if path.is_file()]
    assert indexes
    texts += [f"{path} {path.read_bytes()}" for path in indexes]
    assert [text for text in texts if "dummy-" in text] == []


def test_a_cutout_fetches_only_its_tiles(server, folder):
    dataset = sl.FitsCutoutDataset(f"{server.url}/rice.fits", 32, centers_yx=[[512, 512]])
    server.reset()
    same(dataset[0]["image"].numpy(), cutouts([[512, 512]])[0])
    tile = (folder / "rice.fits").stat().st_size / 256
    assert server.sent < (32 << 10) + 4.5 * tile
    assert len(server.requests) == 3  # the header with the tile table, and two rows of tiles


@pytest.mark.parametrize("path", ["plain", "chunked"])
def test_a_batch_of_hdf5_rows_fetches_them_at_once_and_little_else(server, path):
    dataset = sl.Hdf5Dataset(f"{server.url}/rows.h5", {"row": path})
    dataset.__getitems__(range(0, 256, 32))
    server.reset()
    server.delay = 0.2
    dataset.__getitems__(range(0, 256, 32))
    assert server.sent < ROWS.nbytes / 5
    assert server.most_waiting > 3


@pytest.mark.parametrize("kind", ["stamps", "pictures"])
def test_a_batch_opens_its_files_at_once_even_on_one_thread(server, kind):
    make = sl.FitsDataset if kind == "stamps" else sl.ImageDataset
    dataset = make(f"{server.url}/{kind}", threads=1)
    server.delay = 0.2
    whole(dataset)
    assert server.most_waiting > 3


def test_random_faults_never_give_wrong_values(server):
    kinds = [None] * 9 + [503, "hang up", "cut", "short", "wrong range", "ignore range"]
    server.faults = [kinds[k] for k in np.random.default_rng(0).integers(len(kinds), size=2000)]
    with mock.patch.object(stores, "ATTEMPTS", 30):
        for _ in range(4):
            for name in "rice.fits", "plain.fits":
                dataset = sl.FitsCutoutDataset(f"{server.url}/{name}", 32, centers_yx=CENTERS)
                same(whole(dataset)["image"], cutouts(CENTERS))
            dataset = sl.Hdf5Dataset(f"{server.url}/rows.h5", {"row": "chunked"})
            same(whole(dataset)["row"], ROWS)


@pytest.mark.parametrize("good", range(4))
@pytest.mark.parametrize("name", ["rice.fits", "rows.h5", "jag/bundle_000.hdf5"])
def test_an_outage_at_any_step_names_its_cause(server, name, good):
    url = f"{server.url}/{name}"
    server.faults, server.always = [None] * good, 503
    with pytest.raises(sl.DataError, match="HTTP 503"):
        if name == "rice.fits":
            whole(sl.FitsCutoutDataset(url, 32, centers_yx=CENTERS))
        else:
            whole(sl.JagDataset(url) if "jag" in name else sl.Hdf5Dataset(url, {"row": "chunked"}))


def test_no_collection_can_wait_for_h5pys_lock_while_h5py_waits_for_a_reply(server, monkeypatch):
    collecting, get = [], stores.RemoteObject.get

    def watched(*arguments):
        if any(frame.name == "readinto" for frame in traceback.extract_stack()):
            collecting.append(gc.isenabled())
        return get(*arguments)

    monkeypatch.setattr(stores.RemoteObject, "get", watched)
    same(whole(sl.Hdf5Dataset(f"{server.url}/rows.h5", {"row": "chunked"}))["row"], ROWS)
    assert set(collecting) == {False}
    assert gc.isenabled()


def test_a_missing_object_can_be_skipped(server):
    urls = [f"{server.url}/stamps/stamp_{k:05}.fits" for k in (0, 99, 2)]
    dataset = sl.FitsDataset(urls, header={"id": "OBJID"}, on_error="skip")
    assert (whole(dataset)["id"].tolist(), dataset.skipped) == ([0, 2], [1])


@pytest.mark.parametrize("etags", [True, False])
def test_files_that_are_replaced_between_batches_give_their_new_values(tmp_path, etags):
    def write(sign):
        fits.CompImageHDU(sign * MOSAIC).writeto(tmp_path / "a.fits", overwrite=True)
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file.create_dataset("row", data=sign * ROWS, chunks=(2, 32, 32), compression="gzip")

    write(1)
    with serving(tmp_path) as server:
        server.etags = etags
        stamps = sl.FitsCutoutDataset(f"{server.url}/a.fits", 32, centers_yx=CENTERS)
        rows = sl.Hdf5Dataset(f"{server.url}/a.h5", {"row": "row"})
        for sign in 1, -1:
            write(sign)
            same(whole(stamps)["image"], sign * cutouts(CENTERS))
            same(whole(rows)["row"], sign * ROWS)


def test_the_s3_example_runs(s3, tmp_path, monkeypatch):
    for path in write_mosaics(tmp_path).glob("*.fz"):
        s3.put(f"mosaics/{path.name}", path.read_bytes())
    monkeypatch.setenv("S3_KEY", "dummy-key")
    monkeypatch.setenv("S3_SECRET", "dummy-secret")
    names = {}
    endpoint = {name: s3.options[name] for name in ("endpoint_url", "client_kwargs")}
    with mock.patch.dict("fsspec.config.conf", s3=endpoint):
        exec(examples("remote.md")["s3.py"], names)
    assert len(names["dataset"]) == 128
