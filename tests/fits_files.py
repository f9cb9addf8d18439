"""Writing FITS files card by card, and comparing what we read of them with astropy."""

import warnings

import numpy as np
from astropy.io import fits
from torch.utils.data import DataLoader

import torch_sciload as sl


def raw_hdu(data, *cards, first="SIMPLE  =                    T"):
    """An image HDU whose extra cards are exactly as given."""
    bitpix = data.itemsize * 8 * (-1 if data.dtype.kind == "f" else 1)
    axes = {f"NAXIS{n}": length for n, length in enumerate(data.shape[::-1], 1)}
    structure = {"BITPIX": bitpix, "NAXIS": data.ndim, **axes}
    lines = [first, *(f"{key:8}= {value:20}" for key, value in structure.items()), *cards, "END"]
    head = "".join(line.ljust(80) for line in lines).encode("latin-1")
    body = data.astype(data.dtype.newbyteorder(">")).tobytes()
    return head + b" " * (-len(head) % 2880) + body + bytes(-len(body) % 2880)


def set_card(path, keyword, value, last=True):
    """Overwrite a card in place."""
    data = path.read_bytes()
    at = (data.rindex if last else data.index)(f"{keyword:8}=".encode())
    path.write_bytes(data[:at] + f"{keyword:8}= {value:>20}".ljust(80).encode() + data[at + 80 :])


def by_astropy(path, hdu=0):
    with warnings.catch_warnings(action="ignore"), fits.open(path, memmap=False) as file:
        return file[hdu].data.astype(file[hdu].data.dtype.newbyteorder("="))


def assert_same_bits(tensor, expected):
    found = tensor.numpy()
    np.testing.assert_array_equal(found, expected, strict=True)
    numbers = expected == expected
    assert found[numbers].tobytes() == expected[numbers].tobytes()  # the sign of zero too


def assert_reads_as(path, expected, hdu=None):
    """By the bulk kernel, on its first and later batches, and by the path that URLs take."""
    for name, threads in (path, 1), (f"file://{path}", 2):
        for batch in DataLoader(sl.FitsDataset([name] * 4, hdu, threads=threads), batch_size=2):
            assert_same_bits(batch["image"][1], expected)
