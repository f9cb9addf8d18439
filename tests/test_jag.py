"""JagDataset on bundles and on the NumPy triple, against Conduit's own reading and h5py."""

import hashlib
import json
import pickle
import shutil

import h5py
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.utils.data import DataLoader

import torch_sciload as sl
from torch_sciload.explore.synthetic_jag import INPUTS, VIEWS, write_bundles, write_conduit

SHAPE = (2, 3, 5)
IMAGE_KEYS = [f"{view}/0.0/emi" for view in VIEWS]


def everything(dataset, **options):
    return next(iter(DataLoader(dataset, len(dataset), **options)))


def bundle(path, *changes):
    """A bundle with a sample ``s<k>`` for each dict of the paths in which it differs."""
    tree = {}
    for number, changed in enumerate(changes):
        fields = {
            "inputs/b": 1.0 + number,
            "inputs/a": 2.0,
            "outputs/scalars/y": 3.0,
            "outputs/images/v/0/emi": np.arange(30, dtype="f4") + number,
        }
        for field, value in (fields | changed).items():
            *parents, leaf = f"s{number}/{field}".split("/")
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            if value is not None:
                node[leaf] = value
    write_conduit(path, tree)
    return path


def by_h5py(paths, group, keys):
    rows = []
    for path in paths:
        with h5py.File(path) as file:
            rows += [[sample[f"{group}/{key}"][()] for key in keys] for sample in file.values()]
    return np.array(rows)


@pytest.mark.parametrize("files", ["bundles", "inclusion.sample_list", "exclusion.sample_list"])
def test_corpus_bundles_match_what_conduit_reads(corpus, files):
    folder = corpus / "jag/bundles"
    readback = json.loads((folder / "conduit_readback.json").read_text())
    expected = [(n, s) for file in readback.values() for n, s in file.items() if s["success"] == 1]

    dataset = sl.JagDataset(folder if files == "bundles" else folder / files, dtype=torch.float64)

    assert (len(dataset), dataset.dropped) == (32, 4 * (files == "bundles"))
    assert dataset.image_keys == IMAGE_KEYS
    assert dataset.scalar_keys == list(expected[0][1]["scalars"])
    assert dataset.input_keys == [*INPUTS, "example_numeric_string"]
    batch = everything(dataset)
    for k, (name, sample) in enumerate(expected):
        assert name in dataset.origin(k)
        assert batch["scalars"][k].tolist() == list(sample["scalars"].values())
        assert batch["inputs"][k].tolist() == [
            float(sample["inputs"][n]) for n in dataset.input_keys
        ]
        for image, digest in zip(batch["images"][k], sample["image_sha256"].values(), strict=True):
            stored = image.permute(1, 2, 0).numpy().astype("<f4").tobytes()
            assert hashlib.sha256(stored).hexdigest() == digest


def test_filters_exclude_by_name_and_by_prefix_and_length(corpus):
    options = {"scalar_filters": ["iBT"], "scalar_prefix_filters": [("image_(", 26)]}
    options["input_prefix_filters"] = [("shape_", 0)]
    dataset = sl.JagDataset(corpus / "jag/bundles", **options)
    assert dataset.scalar_keys[-2:] == ["MINradius", "image_(0.0, 0.0)_example1"]
    assert dataset.input_keys == [*INPUTS[1:3], "example_numeric_string"]
    assert sl.JagDataset(corpus / "jag/bundles", scalars=["iBT"], **options).scalar_keys == ["iBT"]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(4, 70, 71), (4, 3, 7), (3, 90, 99), (1, 20, 20), (5, 1, 1)])
def test_images_are_reordered_and_normalized_in_float32(tmp_path, shape, channels_last):
    paths = write_bundles(tmp_path, 2, 3, image_shape=shape)
    terms = np.random.default_rng(0).uniform(0.5, 30, (shape[0], 2))
    stored = by_h5py(paths, "outputs/images", IMAGE_KEYS[::-1]).reshape(6, 3, *shape[1:], -1)
    expected = stored * terms[:, 0].astype("f4") + terms[:, 1].astype("f4")
    expected = expected if channels_last else expected.transpose(0, 1, 4, 2, 3)

    for dtype in torch.float32, torch.float64:
        dataset = sl.JagDataset(
            paths,
            images=VIEWS[::-1],
            image_shape=shape,
            normalize={"images": terms},
            channels_last=channels_last,
            dtype=dtype,
        )
        batch = everything(dataset)
        assert batch["images"].dtype == dtype
        assert_array_equal(batch["images"], expected)
        back = dataset.denormalize(batch)["images"]
        assert_allclose(back if channels_last else back.movedim(2, 4), stored, atol=1e-5)


@pytest.mark.parametrize("workers", [0, 2])
def test_shuffled_epochs_on_threads_agree_with_h5py(tmp_path, workers):
    paths = write_bundles(tmp_path, 3, 6)
    dataset = sl.JagDataset(tmp_path, scalars=["Yn", "BT"], threads=3)
    images = by_h5py(paths, "outputs/images", IMAGE_KEYS).reshape(18, 3, 64, 64, 4)
    scalars = by_h5py(paths, "outputs/scalars", ["Yn", "BT"])[..., 0].astype("f4")
    order = np.random.default_rng(0).integers(0, 18, 20).tolist()
    for copy in dataset, pickle.loads(pickle.dumps(dataset)):
        (batch,) = DataLoader(copy, batch_sampler=[order], num_workers=workers)
        assert_array_equal(batch["images"], images[order].transpose(0, 1, 4, 2, 3))
        assert_array_equal(batch["scalars"].numpy(), scalars[order], strict=True)


def test_samples_may_each_be_stored_in_their_own_way(tmp_path):
    image = np.arange(120.0).reshape(6, 10, 2)
    ways = [
        {"data": image.astype("<f4").ravel()},
        {"data": image.astype(">f4")},
        {"data": image.astype("f4"), "compression": "gzip"},
        {"data": image},
        {"data": image.astype("u2")},
    ]
    numbers = [np.int8(2), np.array([2], ">f8"), " 2e0 ", np.bytes_("2"), np.float16(2)]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for k, (way, number) in enumerate(zip(ways, numbers)):
            file.create_dataset(f"RUN/{k}/img/front", **way)
            file[f"RUN/{k}/p/x"], file[f"RUN/{k}/p/k"] = number, k

    prefixes = {"image_prefix": "img/", "input_prefix": "/p/"}
    terms = {"images": [(1, 0), (2, 1)], "inputs": {"x": (3, 1)}}
    dataset = sl.JagDataset(
        tmp_path, scalars=[], image_shape=(2, 6, 10), normalize=terms, **prefixes
    )

    batch = everything(dataset)
    assert list(batch) == ["images", "inputs"]
    assert batch["inputs"].tolist() == [[k, 7] for k in range(5)]  # untracked: in name order
    assert_array_equal(batch["images"], [[(image * [1, 2] + [0, 1]).transpose(2, 0, 1)]] * 5)


def test_arrays_and_groups_count_for_all_that_they_hold(tmp_path):
    extra = {"inputs/row": np.arange(3), "inputs/tree/q": 7.0, "inputs/tree/p": "8"}
    path = bundle(tmp_path / "a.h5", extra | {"inputs/solver": "fast", "inputs/name": 5})
    dataset = sl.JagDataset(path, image_shape=SHAPE, normalize={"inputs": {"row": (2, 1)}})
    assert dataset.input_keys == ["b", "a", "row", "tree", "name"]
    assert dataset[0]["inputs"].tolist() == [1, 2, 1, 3, 5, 7, 8, 5]
    named = dataset.unflatten(dataset[0]["inputs"], "inputs", by_key=True)["inputs"]
    assert (named["row"].tolist(), named["b"].item()) == ([0, 1, 2], 1)
    with pytest.raises(sl.DataError, match="solver.*not a number"):
        sl.JagDataset(path, image_shape=SHAPE, inputs=["solver"])


def test_keys_are_fixed_once_and_then_found_by_name(tmp_path):
    write_conduit(tmp_path / "a.h5", {"s": {"inputs": {"b": 1, "a": 2}}})
    write_conduit(tmp_path / "b.h5", {"s": {"inputs": {"z": 9, "a": 4, "b": 3}}})
    dataset = sl.JagDataset(tmp_path, images=[], scalars=[])
    assert everything(dataset)["inputs"].tolist() == [[1, 2], [3, 4]]


def test_a_later_run_finds_the_same_keys_unless_the_bundle_has_changed(tmp_path):
    path = bundle(tmp_path / "a.h5", {"inputs/row": np.arange(3)})
    for _ in range(2):
        assert sl.JagDataset(path, images=[])[0]["inputs"].tolist() == [1, 2, 0, 1, 2]
    assert sl.JagDataset(path, input_filters=["b"]).input_keys == ["a", "row"]
    assert sl.JagDataset(bundle(path, {"inputs/new": 1}), images=[]).input_keys == ["b", "a", "new"]


def test_failed_samples_are_dropped_and_counted_unless_listed(tmp_path):
    flag = "performance/success"
    failed = {flag: 0, "inputs/b": None, "outputs/images/v/0/emi": None}
    path = bundle(tmp_path / "a.h5", failed, {flag: 1}, {}, {flag: 2}, {flag: np.nan}, {flag: "1"})
    dataset = sl.JagDataset(path, image_shape=SHAPE)
    assert (dataset.dropped, everything(dataset)["inputs"][:, 0].tolist()) == (3, [2, 3, 6])
    kept = sl.JagDataset(path, images=[], inputs=[], drop_failed=False)
    kept.write_sample_list(tmp_path / "all.txt")
    assert len(kept) == len(sl.JagDataset(tmp_path / "all.txt", images=[], inputs=[])) == 6
    with pytest.raises(sl.DataError, match="drop_failed=False"):
        sl.JagDataset(bundle(tmp_path / "b.h5", {flag: 0}))


def test_flags_are_read_again_when_their_bundle_or_a_linked_file_changes(tmp_path):
    flag, path = "performance/success", tmp_path / "a.h5"
    for own, linked in (0, 1), (1, 1), (None, 0), (None, 1):
        if own is not None:
            with h5py.File(bundle(path, {flag: own}, {}, {}), "r+") as file:
                file[f"s1/{flag}"] = h5py.ExternalLink("flag.h5", "ok")
        with h5py.File(tmp_path / "flag.h5", "w") as file:
            file["ok"] = linked
        assert sl.JagDataset(path, images=[]).dropped == (own == 0) + (linked == 0)


def test_flat_vectors_hold_the_groups_and_come_apart_again(tmp_path):
    paths = write_bundles(tmp_path, 1, 4, image_shape=SHAPE)
    options = {"image_shape": SHAPE, "scalars": ["Yn", "BT"]}
    raw = everything(sl.JagDataset(paths, **options))
    options["normalize"] = {"images": [(2, 1), (50, 0)], "scalars": [(1e-17, 0.5), (2, -1)]}
    pieces = everything(sl.JagDataset(paths, **options))
    groups = {"independent": [["inputs"], ["images", "inputs"]], "dependent": ["scalars", "images"]}

    dataset = sl.JagDataset(paths, **options, **groups)

    batch, images = everything(dataset), pieces["images"].flatten(1)
    assert dataset.slice_points == {"data": [0, 5, 100], "response": [0, 2, 92]}
    assert dataset.sizes == {"images": 90, "scalars": 2, "inputs": 5, "data": 100, "response": 92}
    assert_array_equal(batch["data"], torch.cat([raw["inputs"], images, raw["inputs"]], 1))
    assert_array_equal(batch["response"], torch.cat([pieces["scalars"], images], 1))
    back = dataset.unflatten(batch["response"].requires_grad_(), "response")
    assert back["images"].requires_grad
    assert_allclose(back["images"].detach(), raw["images"], atol=1e-6)
    assert_allclose(back["scalars"].detach(), raw["scalars"], rtol=1e-6)
    first = dataset.unflatten(batch["data"][0, :5], group=0, by_key=True)
    assert first["inputs"][INPUTS[2]] == raw["inputs"][0, 2]
    assert "slice points [0, 5, 100]" in str(dataset.schema)
    assert "BT  x * 2 - 1" in str(dataset.schema)
    with pytest.raises(sl.UsageError, match="'data' has 100 values"):
        dataset.unflatten(batch["response"])
    with pytest.raises(sl.UsageError, match=r"Pass batch\['data'\]"):
        dataset.unflatten(batch)
    for wrong in {"scalar": pieces["scalars"]}, pieces["scalars"], batch:
        with pytest.raises(sl.UsageError, match="takes a dict of some of"):
            dataset.denormalize(wrong)


def test_stats_normalize_each_channel_and_value(tmp_path):
    path = bundle(tmp_path / "a.h5", *({"inputs/row": np.arange(3.0) * k} for k in range(4)))
    plain = sl.JagDataset(path, image_shape=SHAPE)
    dataset = sl.JagDataset(path, image_shape=SHAPE, normalize=plain.stats())
    raw, batch = everything(plain), everything(dataset)
    assert_allclose(batch["inputs"].mean(0), 0, atol=1e-6)
    assert_allclose(batch["inputs"].std(0, correction=0), [1, 0, 0, 1, 1], atol=1e-6)
    assert_allclose(batch["images"].std((0, 1, 3, 4), correction=0), 1, atol=1e-6)
    for piece, values in dataset.denormalize(batch).items():
        assert_allclose(values, raw[piece], atol=1e-5)


def test_bundles_that_are_read_often_give_the_same_values_and_then_their_new_ones(tmp_path):
    dataset = sl.JagDataset(write_bundles(tmp_path, 2, 4))
    for _ in range(2):
        paths = sorted(tmp_path.glob("*.hdf5"))
        images = by_h5py(paths, "outputs/images", IMAGE_KEYS).reshape(8, 3, 64, 64, 4)
        for _ in range(5):
            assert_array_equal(everything(dataset)["images"], images.transpose(0, 1, 4, 2, 3))
        assert len(dataset.files.maps.mappings) == 2
        with h5py.File(shutil.copy(paths[0], tmp_path / "new"), "r+") as file:
            next(iter(file.values()))["outputs/images"][IMAGE_KEYS[0]][...] += 1
        (tmp_path / "new").replace(paths[0])


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("inputs/a", None, "no such"),
        *[
            ("inputs/a", junk, "not a number")
            for junk in ("", "1.5kg", "1,5", "0x10", "1_0", "1d3", "1e999")
        ],
        ("inputs/a", np.ones(2), "has 2 values, but 1"),
        ("inputs/a", 1j, "not real numbers"),
        ("outputs/scalars/y", 1e300, "too large for float32"),
        ("outputs/images/v/0/emi", np.ones(31, "f4"), "has 31 values, but 30"),
        ("outputs/images/v/0/emi", np.ones(3000, "f4"), "has 3,000 values, but 30"),
        ("outputs/images/v/0/emi", np.full(30, 1e300), "too large for float32"),
    ],
)
def test_a_bad_sample_is_named_with_its_file_and_key_or_skipped(tmp_path, key, value, cause):
    path = bundle(tmp_path / "a.h5", {}, {key: value}, {})
    with pytest.raises(sl.DataError, match=f"a.h5, sample 's1'.*{key}.*{cause}"):
        everything(sl.JagDataset(path, image_shape=SHAPE))
    dataset = sl.JagDataset(path, image_shape=SHAPE, on_error="skip")
    batch = everything(dataset)
    assert (batch["inputs"][:, 0].tolist(), dataset.skipped) == ([1, 3], [1])
    assert batch["images"][:, 0, 0, 0, 0].tolist() == [0, 2]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("channels", [4, 5])
def test_an_image_that_overflows_once_scaled_is_refused(tmp_path, channels, channels_last):
    key, images = "outputs/images/v/0/emi", np.ones((2, 100 * channels), "f4")
    images[:, 7] = np.inf, 1e35
    path = bundle(tmp_path / "a.h5", {key: images[0]}, {key: images[1]})
    options = {"normalize": {"images": [(1e6, 0)] * channels}, "channels_last": channels_last}
    dataset = sl.JagDataset(path, image_shape=(channels, 10, 10), **options)
    assert dataset[0]["images"].unique().tolist() == [1e6, np.inf]
    with pytest.raises(sl.DataError, match="'s1'.*emi' is too large for float32"):
        dataset[1]


def test_skipping_takes_the_keys_from_a_sample_that_can_be_read(tmp_path):
    path = bundle(tmp_path / "a.h5", {"inputs/a": "junk"}, {})
    dataset = sl.JagDataset(path, image_shape=SHAPE, on_error="skip")
    assert everything(dataset)["inputs"].tolist() == [[2, 2]]


def test_an_image_stored_with_its_channel_first_is_not_scrambled(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["s/outputs/images/v"] = np.ones(SHAPE, "f4")
    with pytest.raises(sl.DataError, match="channel last"):
        sl.JagDataset(tmp_path, scalars=[], inputs=[], image_shape=SHAPE)[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scalars": ["nope"]}, r"a.h5, sample 's0'.*no key 'nope'.*\['y'\]"),
        ({"scalar_prefix": "/scalars/"}, "no group '/scalars/'.*scalar_prefix"),
        ({"normalize": {"images": [(1, 0)] * 3}}, "3 normalization entries.*2 channels"),
        ({"normalize": {"inputs": [(1, 0)]}}, "1 normalization entries.*2 keys"),
        ({"normalize": {"inputs": {"a": (1, 0), "B": (1, 0)}}}, "has 'B'.*lacks 'b'"),
        ({"normalize": {"inputs": {"a": (0, 1)}}}, "erase the data"),
        ({"normalize": {"images": [(1e39, 0)] * 2}}, "erase the data"),
        ({"normalize": {"image": []}}, "Give a dict"),
        ({"independent": [["pixels"]]}, "Give groups"),
        (
            {"independent": ["images"], "images": [], "dependent": ["inputs"]},
            "'data' would be empty",
        ),
        ({"inputs": {"a", "b"}}, "Give a list"),
        ({"image_shape": (64, 64)}, "channels, height, width"),
        ({"image_shape": (64, 64, 4)}, r"channels first: \(4, 64, 64\)"),
        ({"images": [], "scalars": [], "inputs": []}, "No keys"),
        ({"subset": [0, 0]}, "ascending"),
        ({"dtype": {"data": torch.float64}}, "dtype names"),
    ],
)
def test_wrong_arguments_are_explained(tmp_path, options, message):
    with pytest.raises(sl.SciloadError, match=message):
        sl.JagDataset(bundle(tmp_path / "a.h5", {}), **{"image_shape": SHAPE} | options)


def test_a_bare_dtype_converts_every_output_and_never_overflows(tmp_path):
    dataset = sl.JagDataset(write_bundles(tmp_path, 1, 1), scalars=["BT"], dtype=torch.float16)
    assert {value.dtype for value in dataset[0].values()} == {torch.float16}
    with pytest.raises(sl.DataError, match="scalars.*infinite"):
        sl.JagDataset(tmp_path, dtype=torch.float16)[0]


def test_a_preloaded_cache_needs_no_files(tmp_path):
    path = bundle(tmp_path / "a.h5", {}, {})
    dataset = sl.JagDataset(path, image_shape=None, cache="preload")
    path.unlink()
    assert_array_equal(dataset[1]["images"], np.arange(1, 31).reshape(1, 1, 1, 30))
