import os
from pathlib import Path

import pytest
import torch


@pytest.fixture(scope="session")
def corpus():
    """The folder of real files from other projects, which are not ours to ship."""
    if "SCILOAD_CORPUS" not in os.environ:
        pytest.skip("SCILOAD_CORPUS is not set")
    return Path(os.environ["SCILOAD_CORPUS"]).resolve()


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    """An index cache of the test's own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SCILOAD_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return torch.device(request.param)


@pytest.fixture
def direct(monkeypatch):
    """Fails a test whose HDF5 reads fall back on h5py."""
    monkeypatch.setattr(
        "torch_sciload.hdf5.fallback.read", lambda *_: pytest.fail("read through h5py")
    )
