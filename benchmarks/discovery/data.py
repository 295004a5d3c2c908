"""The public data sets, and a cache of what models make of them."""

import pickle
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from benchmarks.goemotions import load_goemotions


@dataclass(frozen=True)
class Files:
    """`data` has the folders banking77, goemotions and cebab. What `work` holds is not computed again.

    `tables` limits the plantings to those tables.
    """

    data: Path
    work: Path
    tables: tuple[str, ...] = ()

    def cached(self, name, compute):
        path = self.work / f"{name}.pickle"
        if not path.exists():
            self.work.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pickle.dumps(compute()))
        return pickle.loads(path.read_bytes())

    def banking(self, split):
        return pd.read_csv(self.data / "banking77" / f"{split}.csv").rename(columns={"category": "label"})

    def kinds(self, name):
        """Texts that no model here was trained on, and the kinds that each is of."""
        if name == "banking77":
            rows = self.banking("test")
            return rows["text"].tolist(), [[label] for label in rows["label"]]
        if name == "goemotions":
            rows = load_goemotions(self.data / name, split="test").to_pandas()
            return rows["text"].tolist(), [[label] for label in rows["emotion"]]
        rows = pd.read_csv(self.data / name / "dev.csv", dtype=str).fillna("")
        return rows["text"].tolist(), [[part.strip() for part in cell.split(";") if part] for cell in rows["reasons"]]
