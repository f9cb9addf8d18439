"""Making a dataset from a catalogue file, beside libraries that only read its columns."""

from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits
from astropy.table import Table

import torch_sciload as sl

from .harness import Race, once, row

ROWS, NAMES = 50_000, ["id", "c3", "c17"]


def write(home: Path) -> None:
    rng = np.random.default_rng(0)
    table = Table({"id": rng.integers(0, 2**62, ROWS), "kind": rng.choice(["star", "qso"], ROWS)})
    table.update({f"c{k}": rng.normal(20, 2, ROWS).round(6) for k in range(30)})
    table.write(home / "catalog.fits", overwrite=True)
    table.write(home / "catalog.csv", overwrite=True)
    table.to_pandas().to_parquet(home / "catalog.parquet")
    fits.writeto(home / "mosaic.fits", np.zeros((1, 1), np.uint8), overwrite=True)


def readers(form: str) -> dict[str, Any]:
    import fitsio
    import pandas as pd

    return {
        "fits": {"astropy": Table.read, "fitsio": lambda path: fitsio.read(path, columns=NAMES)},
        "csv": {"astropy": Table.read, "pandas": lambda path: pd.read_csv(path, usecols=NAMES)},
        "parquet": {"pandas": lambda path: pd.read_parquet(path, columns=NAMES)},
    }[form]


def declare(form: str) -> None:
    @row("catalogs", f"3 of 32 columns, 50,000 rows, {form}", loading=False)
    def race(folder: Path) -> Race:
        home = once(folder.parent / "wide", write)
        path, centers = home / f"catalog.{form}", np.zeros((ROWS, 2))

        def ours() -> Any:
            dataset = sl.FitsCutoutDataset(
                home / "mosaic.fits", 1, centers_yx=centers, catalog=path, columns=NAMES
            )
            yield dataset._columns.values

        def peer(read: Any) -> Any:
            return lambda: ([np.array(table[name]) for name in NAMES] for table in [read(path)])

        return Race(ours, {name: peer(read) for name, read in readers(form).items()})


for form in "fits", "csv", "parquet":
    declare(form)
