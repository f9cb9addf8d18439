"""Collating other datasets' samples, beside what torch offers for the same job."""

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

import torch_sciload as sl

from .harness import Race, row


def declare(name, sample, ours, peers, batch_size=256, batches=8, workers=0):
    @row("collate", name, loading=False, wall=bool(workers))
    def race(folder):
        rng = np.random.default_rng(0)
        samples = [sample(rng) for _ in range(batch_size * min(batches, 8))] * -(-batches // 8)

        def loading(collate):
            options = {"num_workers": workers, "persistent_workers": bool(workers)}
            loader = DataLoader(samples, batch_size, collate_fn=collate, **options)
            return lambda: loader

        contenders = {name: loading(peer) for name, peer in peers.items()}
        return Race(loading(ours), contenders, samples=len(samples))


def noise(rng, *shape):
    return torch.from_numpy(rng.random(shape, np.float32))


def stamp(rng):
    return {"image": noise(rng, 3, 64, 64), "label": int(rng.integers(9))}


def spectrum(rng):
    return {"flux": noise(rng, rng.integers(500, 4000))}


def cutout(rng):
    return {"flux": noise(rng, 3, *rng.integers(30, 90, 2))}


def by_pad_sequence(samples):
    fluxes = [sample["flux"] for sample in samples]
    padded, lengths = pad_sequence(fluxes, batch_first=True), torch.tensor(list(map(len, fluxes)))
    return padded, torch.arange(padded.shape[1]) < lengths[:, None]


def by_slices(samples):
    fluxes = [sample["flux"] for sample in samples]
    shape = len(fluxes), *map(max, zip(*(flux.shape for flux in fluxes)))
    padded, valid = torch.zeros(shape), torch.zeros(shape, dtype=torch.bool)
    for k, flux in enumerate(fluxes):
        corner = k, *map(slice, flux.shape)
        padded[corner], valid[corner] = flux, True
    return padded, valid


STOCK, PAD = {"torch": default_collate}, sl.Collate(pad={"flux": 0})
declare("3x64x64 and a label", stamp, sl.collate, STOCK)
declare("3x64x64 and a label, batches of 4", stamp, sl.collate, STOCK, 4, 256)
declare("3x64x64 and a label, 2 workers", stamp, sl.collate, STOCK, 256, 16, 2)
declare("tuples of 16 values and a number", lambda r: (noise(r, 16), r.random()), sl.collate, STOCK)
declare("16x16 NumPy arrays", lambda rng: rng.random((16, 16)), sl.collate, STOCK)
declare("padding spectra", spectrum, PAD, {"torch": by_pad_sequence})
declare("padding 3 bands of 30 to 90 pixels a side", cutout, PAD, {"torch": by_slices})
declare(
    "ragged spectra, 2 workers", spectrum, sl.Collate(ragged=["flux"]),
    {"torch": lambda samples: [sample["flux"] for sample in samples]}, 64, 16, 2,
)  # fmt: skip
