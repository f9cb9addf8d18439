"""The open JAG 10K set, as three .npy files."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from test_jag import SHAPE, everything

import torch_sciload as sl


def triple(folder, order="C"):
    rng = np.random.default_rng(0)
    arrays = {
        "images": rng.random((6, 30), "f4"),
        "0_scalars": rng.random((6, 15)).astype(">f4"),
        "params": rng.random((6, 5)),
    }
    for name, array in arrays.items():
        np.save(folder / f"jag10K_{name}.npy", np.asarray(array, order=order))
    return arrays.values()


@pytest.mark.parametrize("order", "CF")
def test_the_numpy_triple_gives_the_same_outputs(tmp_path, order):
    images, scalars, inputs = triple(tmp_path, order)
    for files in tmp_path, sorted(tmp_path.iterdir()), str(tmp_path / "*.npy"):
        batch = everything(pickle.loads(pickle.dumps(sl.JagDataset(files, image_shape=SHAPE))))
        assert_array_equal(batch["images"], images.reshape(6, 1, 3, 5, 2).transpose(0, 1, 4, 2, 3))
        assert_array_equal(batch["scalars"], scalars)
        assert_array_equal(batch["inputs"].numpy(), inputs.astype("f4"), strict=True)
    some = sl.JagDataset(
        tmp_path,
        scalars=["scalar_3", "scalar_0"],
        dependent=["scalars"],
        normalize={"scalars": {"scalar_0": (2, 0)}},
        subset=[1, 4],
    )
    assert_array_equal(some[1]["response"], scalars[4, [3, 0]] * [1, 2])
    assert some.origin(1).endswith("row 4")


def test_a_broken_triple_is_explained(tmp_path):
    _, _, inputs = triple(tmp_path)
    path, dataset = tmp_path / "jag10K_params.npy", sl.JagDataset(tmp_path, image_shape=SHAPE)
    with pytest.raises(sl.DataError, match="row 0.*has 30 values, but 16,384"):
        sl.JagDataset(tmp_path)[0]
    with pytest.raises(sl.UsageError, match="not rows"):
        dataset.write_sample_list(tmp_path / "list.txt")
    np.save(path, inputs[:5])
    with pytest.raises(sl.DataError, match="params.npy: the file now has 5 rows"):
        dataset[0]
    with pytest.raises(sl.DataError, match=r"\[6, 6, 5\] rows"):
        sl.JagDataset(tmp_path)
    for size, cause in (150, "truncated"), (20, "not a .npy file"):
        path.write_bytes(path.read_bytes()[:size])
        with pytest.raises(sl.DataError, match=f"params.npy.*{cause}"):
            sl.JagDataset(tmp_path)
    path.unlink()
    with pytest.raises(sl.DataError, match="three files"):
        sl.JagDataset(tmp_path)
