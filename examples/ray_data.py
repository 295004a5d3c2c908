"""Explain a large table with Ray Data. Each worker loads the pipeline once, and gets the rows in batches.

    pip install "ray[data]"
    python examples/ray_data.py reviews.csv explained/ --datastore STORE --workers 2

On a cluster, STORE and its model must be on the Hub or on a disk that every node can read.
"""

import ray
import typer

import knn_pipeline


class Explain:
    def __init__(self, datastore: str | None) -> None:
        self.explain = knn_pipeline.load(datastore, max_neighbors=0)

    def __call__(self, batch: dict) -> dict:
        results = self.explain(batch["text"].tolist())
        reasons = [next(iter(result["explanations"].values()))["because"] for result in results]
        return batch | {
            "prediction": [result["label"] for result in results],
            "reason": [because[0] if because else "" for because in reasons],
        }


def main(table: str, out: str, datastore: str | None = None, workers: int = 2) -> None:
    rows = ray.data.read_csv(table).materialize()
    pool = ray.data.ActorPoolStrategy(size=workers)
    explained = (
        rows.repartition(4 * workers)
        .materialize()
        .map_batches(Explain, fn_constructor_args=(datastore,), batch_size=256, compute=pool)
    )
    explained.write_parquet(out)


if __name__ == "__main__":
    typer.run(main)
