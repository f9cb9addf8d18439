"""Tables that are read again, and so are mapped."""

import os
import pickle

import numpy as np
import pytest
from astropy.io.fits import Column
from test_tables import column, everything, same, varied, write

import torch_sciload as sl


@pytest.mark.parametrize("samples", ["rows", "files"])
def test_later_epochs_give_the_values_of_the_first(tmp_path, samples):
    """They copy from a mapping."""
    rng = np.random.default_rng(0)
    for k in range(3):
        columns = [it for it in varied(rng, 70) if samples == "rows" or it.name[0] != "v"]
        write(tmp_path / f"{k}.fits", *columns)
    dataset = sl.FitsTableDataset(tmp_path, samples=samples, threads=2)
    order = rng.permutation(len(dataset))
    first, *later = (everything(dataset, order) for _ in range(3))
    assert dataset.files.maps.mappings or samples == "files"
    for again in *later, everything(pickle.loads(pickle.dumps(dataset)), order):
        for got, want in zip(again, first, strict=True):
            for name, value in want.items():
                same(np.asarray(got[name]), np.asarray(value), strict=True)


@pytest.mark.parametrize("change", ["rewritten", "replaced", "truncated", "deleted"])
def test_a_mapped_file_may_change(tmp_path, change):
    old, new = (Column("a", "4000E", array=np.full((16, 4000), value)) for value in (1, 2))
    path = write(tmp_path / "a.fits", old)
    dataset = sl.FitsTableDataset(path)
    assert all((column(dataset) == 1).all() for _ in range(3))
    if change in ("rewritten", "replaced"):
        write(path if change == "rewritten" else tmp_path / "new", new).replace(path)
        os.utime(path, ns=(1, 1))
        assert all((column(dataset) == 2).all() for _ in range(4))
    else:
        os.truncate(path, 9000) if change == "truncated" else path.unlink()
        with pytest.raises(sl.DataError, match="truncated|cannot open"):
            column(dataset)
