"""Short texts whose cause the datastore knows ("usual"), beside those whose cause it has never seen ("others")."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import binomtest

import knn_pipeline
from benchmarks.effects import cebab as cebab_data
from knn_pipeline.registration import EXAMPLE_MODEL

HELD_OUT = Path(__file__).parents[2] / "tests" / "example" / "held_out.tsv"
BANKING_ROWS, BANKING_TESTS = 2_300, 770
# The vote on the whole text has no part in these figures, so the many datastores skip its tuning.
UNTUNED = {"layer": 6, "site": "ffn_input", "pooling": "mean", "k": 8, "temperature": 1.0}


def share(hits) -> dict[str, object]:
    """With Wilson's 95% interval."""
    if not (hits := [bool(hit) for hit in hits]):
        return {"of": 0}
    bounds = binomtest(sum(hits), len(hits)).proportion_ci(method="wilson")
    return {"of": len(hits), "share": [round(float(value), 3) for value in (np.mean(hits), *bounds)]}


def explanations(explain, texts) -> list[dict]:
    return [next(iter(result["explanations"].values())) for result in explain(list(texts), max_neighbors=0)]


def stated_and_right(found: list[dict], held) -> dict[str, object]:
    pairs = [(set(one["because"]), own) for one, own in zip(found, held, strict=True)]
    return {
        "stated": share(bool(said) for said, _ in pairs),
        "right": share(said <= own for said, own in pairs if said),
    }


def pipeline_for(rows: pd.DataFrame, model=EXAMPLE_MODEL, **options):
    table = rows[["text", "reasons"]]
    options |= {"label_columns": "reasons", "label_separator": ";"}
    return knn_pipeline.load(knn_pipeline.Datastore.build(table, model=model, **options))


def example(_: Path) -> dict[str, object]:
    explain, rows = knn_pipeline.load(), pd.read_csv(HELD_OUT, sep="\t", quoting=3)
    others = Path(__file__).with_name("other_causes.txt").read_text(encoding="utf-8").splitlines()
    found = explanations(explain, rows.text)
    first = (one["effects"][0]["label"] == reason for one, reason in zip(found, rows.reason, strict=True))
    return {
        "first right": share(first),
        **stated_and_right(found, [{reason} for reason in rows.reason]),
        "others stated": share(bool(one["because"]) for one in explanations(explain, others)),
    }


def only(table: pd.DataFrame, aspects: set[str]) -> pd.Series:
    """Which rows hold a reason, and none but of these aspects."""
    return table.reasons.map(lambda cell: bool(cell) and all(one.split()[0] in aspects for one in cell.split(";")))


def cebab(data: Path) -> dict[str, object]:
    """Others hold only left-out reasons, and the workers judged food and service absent unless those are left out."""
    stored, texts, _ = cebab_data.read(data / "cebab", "dev")
    figures = {}
    for unseen in ({"ambiance", "noise"}, *({aspect} for aspect in cebab_data.ASPECTS)):
        known = set(cebab_data.ASPECTS) - unseen
        explain, usual = pipeline_for(stored[only(stored, known)], **UNTUNED), texts[only(texts, known)]
        others = texts[only(texts, unseen) & (texts[sorted({"food", "service"} - unseen)] == "unknown").all(axis=1)]
        figures[" and ".join(sorted(unseen))] = {
            **stated_and_right(explanations(explain, usual.text), [set(cell.split(";")) for cell in usual.reasons]),
            "others blamed": share(bool(one["because"]) for one in explanations(explain, others.text)),
        }
    return figures


def banking(data: Path) -> dict[str, object]:
    """Each tenth of the intents is left out in turn. Each test row is asked once as usual, and once as an other."""
    stored, tests = (
        pd.read_csv(data / "banking77" / f"{name}.csv")
        .rename(columns={"category": "reasons"})
        .sample(n, random_state=0)
        for name, n in (("train", BANKING_ROWS), ("test", BANKING_TESTS))
    )
    intents, blamed, usual = sorted(set(stored.reasons)), [], {}
    for tenth in range(10):
        unseen = intents[tenth::10]
        explain = pipeline_for(stored[~stored.reasons.isin(unseen)], **UNTUNED)
        blamed += [bool(one["because"]) for one in explanations(explain, tests[tests.reasons.isin(unseen)].text)]
        asked = tests[tests.reasons.isin(intents[(tenth + 1) % 10 :: 10])]
        usual |= dict(zip(asked.index, explanations(explain, asked.text), strict=True))
    held = [{reason} for reason in tests.reasons[list(usual)]]
    return {**stated_and_right(list(usual.values()), held), "others blamed": share(blamed)}
