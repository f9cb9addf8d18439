import numpy as np
import pytest

from torch_sciload.core.boxes import Boxes, read_blocks, read_plain
from torch_sciload.core.source import LocalSource, address


def random_case(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 12, rng.integers(1, 5)).tolist())
    array = rng.integers(1, 30000, shape).astype(np.int16)
    whole = rng.random(len(shape)) < 0.4
    size = tuple(np.where(whole, shape, rng.integers(1, 9, len(shape))).tolist())
    starts = np.where(whole, 0, rng.integers(-6, 12, (5, len(shape))))
    padded = np.pad(array, 20)
    expected = [padded[tuple(slice(a + 20, a + 20 + n) for a, n in zip(at, size))] for at in starts]
    out = np.zeros((5, *size), np.int16)
    boxes = Boxes(starts, size, address(out) + np.arange(5) * out.strides[0])
    return rng, array, boxes, out, np.stack(expected)


def test_plain_boxes_equal_slices_of_the_padded_array(tmp_path):
    for seed in range(200):
        _, array, boxes, out, expected = random_case(seed)
        (tmp_path / f"{seed}").write_bytes(b"abc" + array.astype(">i2").tobytes())
        with LocalSource(str(tmp_path / f"{seed}")) as source:
            read_plain(source, 3, array.shape, 2, boxes, width=2, thread_count=1 + seed % 2)
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("padded", [False, True])
def test_each_block_is_decoded_once_and_only_as_far_as_needed(padded):
    for seed in range(200):
        rng, array, boxes, out, expected = random_case(seed)
        block = rng.integers(1, 7, array.ndim)
        decoded = []

        def decode(numbers, needed, room, array=array, block=block, decoded=decoded):
            room[:] = 255
            stored = np.pad(array, [(0, 7)] * array.ndim) if padded else array
            for number, count, row in zip(numbers, needed, room):
                corner = np.unravel_index(number, -(-np.array(array.shape) // block)) * block
                values = stored[tuple(map(slice, corner, corner + block))].ravel()
                row.view(np.int16)[:count] = values[:count]
                decoded.append(number)

        read_blocks(array.shape, block.tolist(), 2, boxes, decode, padded=padded)
        np.testing.assert_array_equal(out, expected)
        assert len(set(decoded)) == len(decoded)
