"""Real files from many instruments, against hashes of what astropy gives."""

import hashlib
import json

import numpy as np
import pytest
from torch.utils.data import DataLoader

import torch_sciload as sl


def sha256(tensor):
    values = tensor.numpy().copy()
    if values.dtype.kind == "f":
        values[np.isnan(values)] = np.nan
    return hashlib.sha256(values.tobytes()).hexdigest()


@pytest.fixture
def manifest(corpus):
    return json.loads((corpus / "fits/manifest.json").read_text())["files"]


@pytest.mark.parametrize("prefix", ["", "file://"], ids=["bulk", "general"])
def test_every_image_matches_the_manifest(corpus, manifest, prefix):
    compared, wrong = 0, []
    for entry in manifest:
        path = f"{prefix}{corpus}/fits/{entry['file']}"
        for image in entry["images"]:
            loader = DataLoader(sl.FitsDataset([path] * 4, image["index"]), batch_size=2)
            compared += 1
            if not image.get("sha256"):
                with pytest.raises(sl.SciloadError, match=rf"{entry['file']}, HDU 0.*truncated"):
                    list(loader)
                continue
            expected = tuple(image["shape"]), image["dtype"], image["sha256"]
            for batch in loader:
                found = batch["image"][1]
                if (tuple(found.shape), found.numpy().dtype.name, sha256(found)) != expected:
                    wrong.append((entry["file"], image["index"]))
    assert not wrong
    assert compared == 208


def test_hdus_that_hold_no_image_are_refused(corpus, manifest):
    for entry in manifest:
        for other in entry["other_hdus"]:
            with pytest.raises(sl.SciloadError, match=f"HDU {other['index']}"):
                sl.FitsDataset(corpus / "fits" / entry["file"], other["index"])[0]
