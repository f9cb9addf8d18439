"""A dataset that opens no file, for testing what is built on datasets."""

import numpy as np

from torch_sciload.core.dataset import SampleDataset
from torch_sciload.core.errors import DataError
from torch_sciload.core.files import FileList


class Toy(SampleDataset):
    """Sample ``i`` has "id" ``i``, an "image" full of ``i``, and perhaps a ragged "flux"."""

    def __init__(self, length, *, files=1, group=1, side=4, ragged=False, bad=(), **options):
        self.side, self.ragged, self.bad, self.batches = side, ragged, bad, []
        scattered = np.random.default_rng(0).permutation(length)
        self.file, self.place = scattered % files, scattered // files // group
        names = FileList(f"/toy/{k}" for k in range(files))
        super().__init__(names, ["image", "id"] + ["flux"] * ragged, length, **options)

    def _read(self, indices, batch):
        self.batches.append(indices.tolist())
        for position, i in enumerate(indices.tolist()):
            if i in self.bad:
                batch.fail([position], DataError(f"{self.origin(i)}: sample {i} is bad."))
                continue
            batch.put("image", position, np.full((1, self.side, self.side), i, np.float32))
            batch.put("id", position, np.array(i))
            if self.ragged:
                batch.put("flux", position, np.full(1 + i % 3, i, np.float32))

    def origin(self, index):
        return self.files[self.file[index]]

    def _locality(self):
        return self.file, self.place
