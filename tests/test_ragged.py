import pickle

import pytest
import torch
from torch.utils import _pytree

import torch_sciload as sl


@pytest.fixture(params=["apart", "strided", "packed"])
def batch(request):
    whole = torch.arange(60.0).view(6, 10)
    views = [whole[:2, ::2], whole[3:, 1:3].T, whole[5:5]]
    batch = sl.RaggedBatch(views if request.param == "strided" else [v.clone() for v in views])
    return pickle.loads(pickle.dumps(batch)) if request.param == "packed" else batch


EXPECTED = [[[0, 2, 4, 6, 8], [10, 12, 14, 16, 18]], [[31, 41, 51], [32, 42, 52]], []]


def lists(batch):
    return [sample.tolist() for sample in batch]


def test_samples_are_views_with_their_own_shapes(batch):
    assert (len(batch), batch.shapes, lists(batch)) == (3, [(2, 5), (2, 3), (0, 10)], EXPECTED)
    assert repr(batch) == "RaggedBatch(3 samples, shape=(0..2, 3..10), dtype=float32, device=cpu)"
    batch[1:][0].zero_()
    assert batch.to(torch.float64)[1].sum() == 0


def test_moving_keeps_the_values(batch, device):
    moved = batch.to(device, torch.float64)
    assert (moved.dtype, moved.device.type, lists(moved)) == (torch.float64, device.type, EXPECTED)
    assert batch.to("cpu") is batch and batch.to("meta").shapes == batch.shapes
    if device.type == "cuda":
        assert batch.pin_memory().is_pinned() and lists(batch.pin_memory()) == EXPECTED


def test_pad_and_stack(batch):
    padded = batch.pad(-1)
    assert padded.shape == (3, 2, 10) and torch.equal(batch.mask(), padded >= 0)
    assert padded[1, :, :3].tolist() == EXPECTED[1]
    assert sl.RaggedBatch([batch[1], batch[1]]).stack().tolist() == [EXPECTED[1]] * 2
    with pytest.raises(sl.BatchError, match=r"sample 1 has shape \(2, 3\).*pad"):
        batch.stack()


def test_copy_to_fills_a_flat_tensor_or_a_list(batch):
    flat = [value for sample in EXPECTED for row in sample for value in row]
    assert batch.copy_to(torch.empty(16)).tolist() == flat
    assert batch.copy_to(torch.empty(32)[::2]).tolist() == flat
    assert lists(batch.copy_to([torch.empty(shape) for shape in batch.shapes])) == EXPECTED
    for out in torch.empty(17), torch.empty(16, dtype=torch.float16):
        with pytest.raises(sl.BatchError):
            batch.copy_to(out)


def test_it_is_a_pytree_node(batch):
    mapped = _pytree.tree_map(torch.neg, {"x": batch})["x"]
    assert isinstance(mapped, sl.RaggedBatch) and mapped[1][0, 0] == -31


def test_the_one_way_to_a_buffer_raises_unless_there_is_one():
    whole = torch.arange(6)
    assert sl.RaggedBatch(whole.split([2, 4])).unsafe_flat_buffer().data_ptr() == whole.data_ptr()
    for samples in [whole[2:], whole[:2]], [whole[::2]], [whole[:2], whole[2:].clone()]:
        with pytest.raises(sl.BatchError, match="not one contiguous buffer"):
            sl.RaggedBatch(samples).unsafe_flat_buffer()


@pytest.mark.parametrize("other", [torch.ones(2, dtype=torch.int8), torch.ones(1, 2), [1.0]])
def test_samples_must_agree(other):
    with pytest.raises(sl.BatchError, match="(?i)sample 1"):
        sl.RaggedBatch([torch.ones(2), other])
