"""The measured quality of a datastore, of its explanations of a table, and of a trained classifier."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from knn_pipeline.views.blocks import Block, Blocks, Inline, Paragraph, Section, Table, View
from knn_pipeline.views.terminal import print_blocks
from knn_pipeline.views.text import percent

if TYPE_CHECKING:
    from knn_pipeline.training.classifier import TrainedClassifier

Figures = Mapping[str, Any]

MEASURES = {"accuracy": "Accuracy", "ece": "ECE", "brier": "Brier score", "agreement": "Agreement with the model"}
_EFFECT_MEASURES = {
    "stated": "A reason is stated, where the row has a known one",
    "stated_right": "All that is stated is then right",
    "blamed": "A reason is stated, where the row has no known one",
    "first_reason_accuracy": "The first reason or candidate is a true one",
    "against_prediction": "It usually goes with another prediction",
    "presence_f1": "Presence: F1",
    "presence_ece": "Presence: ECE",
}
_STATEMENTS = {
    "stated": "A reason is stated, where the row has one",
    "right": "The surest one is then right",
    "blamed": "A reason is stated, with the row's own left out",
}
METHODS = {
    "held-out": "held-out rows",
    "cross-validation": "rows by cross-validation",
    "leave-one-out": "rows, each left out in turn",
}
_SET_APART = {
    "rows_with_own_rows": "{:,} rows are stored themselves or share a stored group; those neighbours were left out.",
    "rows_with_unknown_labels": "{:,} rows have a label that the datastore lacks, so it cannot name that label.",
    "rows_without_neighbors": "{:,} rows had no neighbour outside their own group, and were not scored.",
    "unlabelled_rows": "{:,} rows have no label in this set, and were not scored.",
}
FEW_ROWS = 200


def print_datastore(headline: str, label_sets: Mapping[str, Figures], has_layers: bool) -> None:
    blocks: list[Block] = [Paragraph(line) for line in headline.split("\n")]
    for name, label_set in label_sets.items():
        measured: Blocks = [Paragraph("There are too few confirmed rows or groups to measure its quality.", "muted")]
        if quality := label_set["quality"]:
            notes = [f"Measured on {quality['rows']:,} {METHODS[quality['method']]}."]
            if quality["stale"]:
                notes.append(
                    "The rows have changed since then. Run `knn-explain tune` to update the settings and figures."
                )
            measured = _vote_figures(quality, notes)
        about: Blocks = [Paragraph(describe_settings(label_set["settings"], has_layers))]
        if embedder := label_set["embedder"]:
            about = [*about, Paragraph(f"Passages are compared by the sentence encoder {embedder}.")]
        if guesses := label_set["model_labelled"]:
            about = [*about, Paragraph(f"{guesses:,} rows are model-labelled. Only confirmed rows measure it.")]
        stated = label_set["statements"] and _statements(label_set["statements"])
        blocks.append(Section(f"{name}: {len(label_set['labels']):,} labels", [*about, stated, *measured]))
    print_blocks(blocks)


def _statements(figures: Figures) -> Table:
    from knn_pipeline.analysis.results import rate

    rows: list[list[Inline]] = []
    for (key, title), count in zip(_STATEMENTS.items(), figures.get("counts") or (0, 0, 0), strict=True):
        if (value := figures[key]) is not None:
            found = rate(value * count, count)
            rows.append([title, value, f"{found.low:.3f} – {found.high:.3f}" if found else None])
    return Table([f"Stated reasons, on {figures['rows']:,} held-out rows", "Value", "95% interval"], rows)


def print_evaluation(results: Mapping[str, Figures]) -> None:
    for name, figures in results.items():
        notes = []
        if sets := figures["prediction_sets"]:
            notes.append(
                f"Prediction sets for {percent(sets['target'])} coverage hold the right label for "
                f"{percent(sets['coverage'], 1)} of rows, with {sets['mean_size']:.1f} labels on average."
            )
        if figures["low_support"] is not None:
            notes.append(f"Support is low for {percent(figures['low_support'], 1)} of rows, where 5% is expected.")
        notes += [note.format(figures[key]) for key, note in _SET_APART.items() if figures[key]]
        effects = figures["effects"] and _table("Reasons by passage", _EFFECT_MEASURES, figures["effects"])
        print_blocks([Section(f"{name}: {figures['rows']:,} rows", [effects, *_vote_figures(figures, notes)])])


def classifier_view(result: "TrainedClassifier") -> View:
    measures = Table(
        ["Rows", "Accuracy", "Always the commonest", "Matthews correlation"],
        [[result.eval_rows, result.accuracy, result.majority_accuracy, result.matthews_correlation]],
    )
    advice = Paragraph("It was not evaluated. For that, pass --eval-data or --eval-split.")
    title = (
        f"Saved a classifier of {len(result.labels)} classes, trained on {result.train_rows:,} rows, to "
        f"{result.folder}."
    )
    return View(result=result, title=title, blocks=[measures if result.eval_rows else advice])


def describe_settings(settings: Figures, has_layers: bool) -> str:
    place = f"layer {settings['layer']}, {settings['site']}, {settings['pooling']} pooling"
    parts = [place if has_layers else "the sentence encoder's vectors"]
    parts += [f"joined with layer {one['layer']} {one['site']} {one['pooling']}" for one in settings["joined"]]
    if settings["projection"] == "whiten":
        parts.append("half-whitened")
    if settings["projection"] == "lda":
        parts.append(f"LDA fitted to {settings['fitted_to']}")
    parts += [f"k = {settings['k']}", f"temperature {settings['temperature']:g}"]
    if settings["null_weight"] != 1:
        parts.append(f"the null label weighted by {settings['null_weight']:g}")
    if settings["power"] != 1:
        parts.append(f"recalibrated by the power {settings['power']:g}")
    return ", ".join(parts)


def _table(heading: str, measures: Mapping[str, str], figures: Figures) -> Table:
    baseline = figures.get("baseline")
    rows = [
        [
            title,
            figures[key],
            "{:.3f} – {:.3f}".format(*figures["intervals"][key]),
            *([baseline[key]] if baseline else []),
        ]
        for key, title in measures.items()
        if figures[key] is not None
    ]
    return Table([heading, "Value", "95% interval", *(["Baseline"] if baseline else [])], rows)


def _vote_figures(figures: Figures, notes: list[str]) -> Blocks:
    notes = [
        *notes,
        "The baseline is the score without reading the input, from label frequencies and the model's commonest answer.",
        "ECE is the expected calibration error. On this many rows, even perfect calibration would show about "
        f"{figures['ece_if_calibrated']:.3f}.",
    ]
    if figures["agreement"] is not None:
        notes.append("Agreement is how often the model's prediction can be guessed from the reasons alone.")
    if figures["rows"] < FEW_ROWS:
        notes.append("With so few rows these figures are rough: read the intervals.")
    return [_table("Vote on the whole text", MEASURES, figures), *(Paragraph(note, "muted") for note in notes)]
