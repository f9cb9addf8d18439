"""Makes the CPU run the torch ops that a GPU would, in place of the kernels."""

import sys

import pytest

from torch_sciload import transforms


@pytest.fixture(autouse=True, params=["kernel", "device data", "device parameters"])
def path(request, monkeypatch):
    """Runs each test three ways. A GPU's parameters may be drawn on the host, or be on it too."""
    spared = ("parameters", "regions") if request.param == "device data" else ()
    for name, module in list(sys.modules.items()) if request.param != "kernel" else ():
        folder, _, file = name.rpartition(".")
        if folder == transforms.__name__ and file not in spared:
            monkeypatch.setattr(module, "on_host", lambda *_: False, raising=False)
    return request.param
