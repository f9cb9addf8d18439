"""Datasets from LBANN's prototext configs and YAML schemas."""

import json
import os
import pickle
import random
import re
import time

import h5py
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.utils.data import DataLoader

import torch_sciload as sl
from torch_sciload.explore.synthetic_jag import write_conduit

METADATA = """data_set_metadata {
  schema {
    independent: [{ pieces: [JAG_Input, 2] }]  # by name or by number
    input_prefix: "/inputs/"
    scalar_prefix: '/out' "puts/"
    jag_input_keys: ["k", "minus"];
  }
  normalization {
    jag_input_normalization_params: [{ scale: 1 }, { scale: 2 bias: -1e0 }]
  }
}
"""
READER = """data_reader {
  reader {
    name: "jag_conduit" role: "train" shuffle: true
    sample_list: "list.txt"
    fraction_of_data_to_use: 0.8
    validation_fraction: 0.25 tournament_fraction: 0.1
  }
}
"""


@pytest.fixture
def folder(tmp_path):
    samples = {f"s{k}": {"inputs": {"minus": -k, "k": k}, "outputs": {"y": 0.5}} for k in range(50)}
    write_conduit(tmp_path / "a.h5", samples)
    (tmp_path / "list.txt").write_text("CONDUIT_HDF5_EXCLUSION\n50 0 1\n.\na.h5 50 0\n")
    return tmp_path


def configured(folder, text, **options):
    (folder / "config").write_text(text)
    return sl.JagDataset.from_prototext(folder / "config", **options)


def numbers(dataset):
    return [int(dataset[k]["data"][0]) for k in range(len(dataset))]


def test_lbanns_metadata_gives_its_slice_points_and_normalized_values(corpus):
    config, bundles = corpus / "jag/prototext/jag_100M_metadata.prototext", corpus / "jag/bundles"
    entries = re.findall(r"(?m)^ +\{ scale: (\S+) +bias: (\S+) \},? +#(\S*)", config.read_text())
    terms = np.array([entry[:2] for entry in entries], float)
    keys = [entry[2] for entry in entries[:20]]

    dataset = sl.JagDataset.from_prototext(config, files=bundles / "inclusion.sample_list")

    assert dataset.slice_points == {"data": [0, 49167, 49172], "response": [0, 5]}
    batch = next(iter(DataLoader(dataset, 8)))
    readback = json.loads((bundles / "conduit_readback.json").read_text())["bundle_000.hdf5"]
    with h5py.File(bundles / "bundle_000.hdf5") as file:
        for data, response, (name, sample) in zip(*batch.values(), readback.items()):
            raw = np.array([(sample["scalars"] | sample["inputs"])[key] for key in keys])
            views = [view["0.0/emi"][()] for view in file[name]["outputs/images"].values()]
            images = np.reshape(views, (3, -1, 4)) * terms[20:, 0].astype("f4")
            expected = np.append(images.swapaxes(1, 2), raw * terms[:20, 0] + terms[:20, 1])
            assert_array_equal(data.numpy(), expected.astype("f4"), strict=True)
            assert_array_equal(response, data[-5:])
            assert_allclose(dataset.unflatten(data)["scalars"], raw[:15], rtol=1e-5)


def test_lbanns_readers_give_their_shares(corpus, folder):
    (metadata := folder / "metadata").write_text(METADATA)
    configs, files = corpus / "jag/prototext", folder / "list.txt"
    current = configs / "jag_conduit_reader.prototext"
    for role, length in {"train": 40, "validate": 5, "tournament": 5, "test": 5}.items():
        given = {"test": files} if role == "test" else files
        assert (
            len(sl.JagDataset.from_prototext(current, metadata, files=given, role=role)) == length
        )
    files.rename(folder / "index.txt")
    old = configs / "v0.99_data_reader_jag_conduit_lustre.prototext"
    assert numbers(sl.JagDataset.from_prototext(old, metadata, base_dir=folder)) == list(range(50))
    for paths, message in [
        ([current, metadata], "line 17: there is no file .*1M_A/t0_index.txt.*files="),
        ([configs / "hydra_metadata.prototext"], "line 68: .*inside normalization"),
        ([configs / "exagan_hdf5_reader.prototext"], "line 3: .*from_schemas"),
    ]:
        with pytest.raises(sl.DataError, match=message):
            sl.JagDataset.from_prototext(*paths)


def test_splits_are_disjoint_and_depend_only_on_the_seed(folder):
    def split(text, **options):
        roles = "train", "tournament", "validate"
        return [numbers(configured(folder, METADATA + text, role=r, **options)) for r in roles]

    first = split(READER)
    assert list(map(len, first)) == [26, 4, 10]
    assert len({number for part in first for number in part}) == 40
    torch.manual_seed(1), np.random.seed(1)
    old = READER.replace("fraction_of", "percent_of").replace("_fraction", "_percent")
    assert first == split(old) != split(READER, seed=1)
    counted = READER.replace("fraction_of_data_to_use: 0.8", "absolute_sample_count: 20")
    in_order = split(counted.replace("true", "false"))
    assert in_order == [list(range(13)), [13, 14], list(range(15, 20))]


def test_a_role_with_its_own_reader_takes_nothing_from_training(folder):
    own = 'reader { name: "jag_conduit" role: "validate" data_filename: "*.h5" '
    own += "absolute_sample_count: 3 }\nreader {"
    text = METADATA + READER.replace("reader {\n    name", own + "name")
    assert len(configured(folder, text)) == 36
    assert numbers(configured(folder, text, role="validate")) == [0, 1, 2]


def test_two_readers_cannot_be_given_the_same_files(folder):
    test = 'reader { name: "jag_conduit" role: "test" fraction_of_data_to_use: 1 }'
    text = METADATA + READER.replace("reader {\n", f"reader {{ {test}\n", 1)
    whole = sl.JagDataset(folder, images=[], scalars=[])
    files = {"train": folder / "a.txt", "test": folder / "b.txt"}
    whole.write_sample_list(files["train"], range(47))
    whole.write_sample_list(files["test"], range(47, 50))
    assert numbers(configured(folder, text, files=files, role="test")) == [47, 48, 49]
    assert max(numbers(configured(folder, text, files=files))) < 47
    for config, given, message in [
        (text, folder, "'test' has a reader of its own"),
        (text, dict.fromkeys(files, folder), "the same files"),
        (METADATA, folder, "there is no reader"),
    ]:
        with pytest.raises(sl.UsageError, match=message):
            configured(folder, config, files=given, role="test")
    for samples in folder, files["test"]:
        with pytest.raises(sl.UsageError, match="Pass it as files="):
            sl.JagDataset.from_prototext(samples)


def test_each_trainer_reads_its_own_list(folder):
    whole = sl.JagDataset(folder, images=[], scalars=[])
    for trainer in range(2):
        whole.write_sample_list(folder / f"m_t{trainer}_list.txt", range(trainer, 50, 2))
    flags = "sample_list_per_trainer: true index_list_per_model: true absolute_sample_count: 2"
    text = METADATA + re.sub(r"shuffle: true|fraction_of.*\n.*", "", READER)
    text = text.replace('"list.txt"', f'"list.txt" {flags}')
    assert numbers(configured(folder, text, model="m")) == [0, 2]
    assert numbers(configured(folder, text, model="m", trainer=1)) == [1, 3]
    assert numbers(configured(folder, text, model="m", trainer=1, files=folder / "list.txt")) == [
        1,
        3,
    ]


def test_normalization_stays_with_its_key_when_others_are_chosen(folder):
    assert configured(folder, METADATA, files=folder)[3]["data"].tolist() == [3, -7, 0.5]
    for keys, expected in (["minus", "k"], [-7, 3, 0.5]), (["minus"], [-7, 0.5]), ([], [0.5]):
        assert (
            configured(folder, METADATA, files=folder, inputs=keys)[3]["data"].tolist() == expected
        )
    unnamed = METADATA.replace('"k", "minus"', "")
    assert configured(folder, unnamed, files=folder)[3]["data"].tolist() == [-3, 5, 0.5]
    with pytest.raises(sl.DataError, match="line 9: .*cannot be matched"):
        configured(folder, unnamed, files=folder, inputs=["k", "minus"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("jag_input_keys", "jag_inputs_keys", "line 6: .*Write jag_input_keys"),
        ('"k", "minus"', '"k" , minus', "line 6: expected text in quotes"),
        ('"k", "minus"', '"k"', "line 9: .*2 entries for 1 keys"),
        ("{ scale: 1 }", "{ bias: 1 }", "line 9: scale 0.0"),
        ("{ scale: 1 },", "{ scale: 1 }", "line 9: expected ',' or ']'"),
        ("scale: 2 ", "scale: 2,5 ", "line 9: expected a field's name"),
        ("JAG_Input", "Undefined", "line 3: expected JAG_Image or"),
        ("schema {", "schema { image_width: 4", "line 2: image_width needs both"),
        ("schema {", "schema { input_prefix: ''", "line 4: input_prefix is given twice"),
        ("0.1\n  }\n}", "0.1\n  }", "line 18: .*the end of the file"),
        ("0.8", "80", "line 16: .*from 0 to 1"),
        ("0.8", "0", "line 13: set exactly one"),
        ("0.8", "0.8 absolute_sample_count: 4", "line 16: set exactly one"),
        ("0.8", "0.01", "line 16: .*asks for 0 of 50"),
        ("0.25", "0.01", "line 17: validation_fraction takes 0"),
        ("0.25", "0.9", "line 17: tournament_fraction takes 4 of the 4"),
        ('"train"', '"training"', "line 14: role 'training'"),
        ("data_reader {", "model {" + "a {" * 9999, "line 12: blocks nest over 64"),
        (METADATA + "data_reader {", "data_reader { requires_data_set_metadata: true", "requires"),
    ],
    ids=lambda text: text[:20],
)
def test_a_malformed_config_is_explained_with_its_line(folder, old, new, message):
    with pytest.raises(sl.SciloadError, match=f"config.*{message}"):
        configured(folder, (METADATA + READER).replace(old, new))


def test_what_has_no_bearing_is_passed_over_and_what_is_not_applied_is_logged(folder, caplog):
    model = "model { layer { name: 'a' dims: [1, -2.5e3] on: true x < y: -inf > } }\n"
    text = model + METADATA + READER.replace("shuffle", "gan_labelling: true shuffle")
    assert len(configured(folder, text.replace("\n", "\r\n"))) == 26
    assert "line 15: gan_labelling is not applied" in caplog.text


def test_a_held_out_role_is_never_the_training_set(folder):
    with pytest.raises(sl.UsageError, match="no reader to say"):
        configured(folder, METADATA, files=folder, role="validate")
    with pytest.raises(sl.UsageError, match="no reader or fraction"):
        configured(folder, METADATA + READER, role="test")


DATA_SCHEMA = """metadata:
  ordering: 5
img:
  metadata:
    dims: [2, 3]
    channels: 2
    scale: [1, 1e1]
0.0:
  on:
  010:
    metadata:
      bias: "1.5"
count:
  metadata:
    ordering: 1
label:
"""
IMAGE = np.arange(12, dtype="f4").reshape(2, 3, 2)


def described(folder, experiment, data=DATA_SCHEMA, **options):
    sample = {"img": IMAGE, "0.0": {"on": 1.0, "010": 2.0}, "label": "cat"}
    write_conduit(
        folder / "s.h5", {"RUN": {f"{k}": sample | {"count": 3 << 30 * k} for k in (0, 1)}}
    )
    (folder / "data.yaml").write_text(data)
    (folder / "experiment.yaml").write_text(experiment)
    schemas = folder / "data.yaml", folder / "experiment.yaml"
    dataset = sl.Hdf5Dataset.from_schemas(folder / "s.h5", *schemas, **options)
    return next(iter(DataLoader(pickle.loads(pickle.dumps(dataset)), 2)))


def test_lbanns_jag_schemas_give_one_float64_pack(corpus):
    schemas = [corpus / f"jag/schemas/jag_{name}_schema.yaml" for name in ("data", "experiment")]
    dataset = sl.Hdf5Dataset.from_schemas(corpus / "jag/bundles/exclusion.sample_list", *schemas)
    with h5py.File(corpus / "jag/bundles/bundle_002.hdf5") as file:
        sample = file["0.0.29.49.10:0"]
        image = sample["outputs/images/(90.0, 0.0)/0.0/emi"][()].reshape(-1, 4)
        expected = [
            sample["inputs/shape_model_initial_modes:(4,3)"][()] * 1.666672 + 0.5,
            sample["outputs/scalars/BWx"][()] * 7.610738 - 0.4075375,
            sample["outputs/scalars/BT"][()] * 1.459875 - 3.427656,
            (image * np.array([29.258502, 858.26596, 100048.72, 4807207.0])).T.ravel(),
        ]
    assert (len(dataset), dataset.outputs) == (32, ("datum",))
    assert_array_equal(dataset[31]["datum"].numpy(), np.concatenate(expected), strict=True)


def test_packs_go_by_ordering_and_then_by_the_data_schema(tmp_path):
    experiment = {
        "metadata": {"pack": "Datum", "coerce": "Float32"},
        "0.0": {"010": None, "on": {"metadata": {"pack": "samples"}}},
        "count": {},
        "img": {"metadata": {"pack": "responses", "coerce": "double", "scale": [2, 2]}},
    }
    batch = described(tmp_path, json.dumps(experiment, indent="\t"))
    assert_array_equal(batch["responses"].numpy(), [IMAGE.ravel() * np.float64(2)] * 2, strict=True)
    assert batch["samples"].tolist() == [[3, 1, 3.5], [3 << 30, 1, 3.5]]


@pytest.mark.parametrize(
    ("directives", "expected"),
    [
        ("", IMAGE * [1, 10]),
        ("hwc: chw", (IMAGE * [1, 10]).transpose(2, 0, 1)),
        ("layout: hwc, transpose: chw", (IMAGE * [1, 10]).transpose(2, 0, 1)),
        ("layout: chw", IMAGE.reshape(2, 2, 3) * [[[1]], [[10]]]),
    ],
)
def test_unpacked_fields_keep_their_names_and_true_shapes(tmp_path, directives, expected):
    batch = described(tmp_path, f"img:\n  metadata: {{{directives}}}\n0.0:\nlabel:\n")
    assert list(batch) == ["img", "0.0/on", "0.0/010", "label"]
    assert_array_equal(batch["img"][1].numpy(), expected.astype("f4"), strict=True)
    assert (batch["0.0/010"].tolist(), batch["label"]) == ([[3.5]] * 2, ["cat"] * 2)


@pytest.mark.parametrize(
    ("experiment", "message"),
    [
        ("count:\nimgs:", "experiment.yaml, line 2: 'imgs' is not in.*Write 'img'"),
        ("img:\n\tmetadata:", "experiment.yaml, line 2: this is not YAML"),
        ("img:\nimg:", "line 2: 'img' is given twice"),
        ("img:\n  pack: datum", "line 2: expected names"),
        ("# nothing", "names no fields"),
        ("img:\n  metadata:\n    bias: [1]", "line 3: bias has 1 entries. Give 2"),
        ("img:\n  metadata:\n    scale: [1, x]", "line 3: scale has 'x'"),
        ("img:\n  metadata:\n    coerce: half", "line 3: coerce is"),
        ("img: {metadata: {dims: [3, 3]}}", "s.h5, sample 'RUN/0': 'img' has 12 values"),
        ("count: {metadata: {scale: 2}}", "'count' is int64, which cannot be scaled"),
        ("count: {metadata: {coerce: int}}", "sample 'RUN/1': 'count' cannot be int32"),
        ("label: {metadata: {coerce: int}}", "'label' is text"),
        (
            "metadata: {pack: p}\nimg:\n0.0:",
            "'0.0/on' is float64, but 'img' in its pack is float32",
        ),
        ("img: " + "[" * 99999, "line 1: .*nest"),
        ("img: " + "{a: " * 65 + "}" * 65, "line 1: a schema nests at most 64"),
        ("img: &a\n  again: *a", "line 2: a schema nests at most 64"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_schema_is_explained(tmp_path, experiment, message):
    with pytest.raises(sl.DataError, match=message):
        described(tmp_path, experiment)


def test_fuzzed_configs_and_schemas_give_a_dataset_or_our_error(folder):
    rng = random.Random(0)
    described(folder, "img:\n  metadata: {hwc: chw, pack: a, coerce: double}\n0.0:\ncount:")
    experiment = (folder / "experiment.yaml").read_text()
    words = [*"{}[]<>:,;'\"#\\\n\t&*!-.0é\x01", "", "1e999", "nan", "9" * 5000, "\\0", "\\xff", "/"]
    end, rounds, read = time.process_time() + float(os.environ.get("SCILOAD_FUZZ_SECONDS", 1)), 0, 0
    while rounds < 200 or time.process_time() < end:
        rounds, texts = rounds + 1, [METADATA + READER, DATA_SCHEMA, experiment]
        tokens = re.findall(r"\w+|\W", texts[which := rng.randrange(3)])
        for _ in range(rng.randint(1, 2)):
            tokens[rng.randrange(len(tokens))] = rng.choice(rng.choice([words, tokens]))
        texts[which], schemas = "".join(tokens), [folder / "data.yaml", folder / "experiment.yaml"]
        try:
            for path, text in zip(schemas, texts[1:]):
                path.write_text(text)
            if which:
                read += bool(sl.Hdf5Dataset.from_schemas(folder / "s.h5", *schemas)[0])
            else:
                read += bool(configured(folder, texts[0])[0])
        except sl.SciloadError:
            pass
    assert read
