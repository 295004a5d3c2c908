"""The view of what `reproduce` found."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from knn_pipeline.cards import reliability_diagram
from knn_pipeline.views.blocks import Chart, Inline, Items, Note, Paragraph, Section, Span, Table, View
from knn_pipeline.views.charts import Line, line_chart
from knn_pipeline.views.text import number, percent

Results = Mapping[str, Any]

_SETS = {"phenomenon": "Phenomena", "paradigm": "Paradigms", "error_type": "Error types"}
_RULES = {
    "paper_settings": "The paper's settings",
    "paper_rule": "The paper's rule",
    "ece_on_selection": "Lowest ECE, selection half",
    "brier_on_selection": "Lowest Brier, selection half",
    "tuned": "Our tuning",
    "whitened": "Our tuning, half-whitened",
    "lda": "Our tuning, with LDA",
}
_PARTS = {"held_out": "all held out", "reporting": "reporting half"}
_FACTORS = {"layer": "layer", "site": "site", "k": "K", "temperature": "τ"}
_MEASURES = {"ece": "ECE", "accuracy": "Accuracy"}


def reproduction_view(results: Results) -> View:
    data, model = results["data"], results["model"]
    quick = "This was a quick run on a small part of the data. Its figures cannot be compared with the paper's."
    setting = (
        f"The classifier's Matthews correlation on {model['cola_dev_rows']:,} CoLA dev rows is "
        f"{model['matthews_correlation']:.3f}, and the paper's is {results['paper']['matthews_correlation']}. It "
        f"judges {percent(model['blimp_accuracy'])} of the {data['held_out']:,} held-out BLiMP sentences rightly, and "
        f"{data['stored']:,} other sentences are stored."
    )
    about = (
        "The paper's rule takes the grid's lowest ECE on the very rows that it reports, so its ECE is optimistic. The "
        "next two rules choose on one half and report on the other. Our tuning is what build does, and sees only "
        "stored rows. LDA is fitted to the labels, so it shows what the representation holds more than what the model "
        "finds near. ECE alone proves little, since an answer that ignores the input is calibrated too. “ECE if "
        "calibrated” is what chance alone gives a perfectly calibrated predictor on as many rows. Agreement is how "
        "often the model's judgement can be told from the explanation. Ranges are 95% bootstrap intervals over pairs."
    )
    cards = [Section(f"{_SETS[name]} ({data['labels'][name]})", [_by_rule(results, name)]) for name in _SETS]
    return View(
        result=results,
        kind="knn-explain reproduce",
        title="Explaining acceptability judgements by nearest neighbours",
        lead=[
            "The experiment of Goto, Deguchi, Kamigaito and Watanabe (IPSJ SIG-NL 261, 2024), beside this package's "
            "own tuning. Our source is the authors' slides and the classifier is not theirs, so its best layer can "
            "differ. The manual's page on the reproduction says how we read the details."
        ],
        blocks=[
            Note(quick, "warn") if results["quick"] else None,
            Section("Results", [Paragraph(setting), *cards], about, link="Results"),
            *(replace(section, page_only=True) for section in _studies(results)),
        ],
    )


def _by_rule(results: Results, name: str) -> Table:
    def cells(found: Results) -> Iterator[Inline]:
        for key, digits in {"accuracy": 3, "ece": 4, "ece_if_calibrated": 4, "brier": 3, "agreement": 3}.items():
            ends = found.get("intervals", {}).get(key)
            yield [number(found.get(key), digits), Span("{:.3f}–{:.3f}".format(*ends), "aside") if ends else ""]

    settings, ece = (results["paper"][key][name] for key in ("settings", "ece"))
    rows = [[Span("The paper's report", "muted"), _settings(settings), "its 5%", *cells({"ece": ece})]]
    for rule, label in _RULES.items():
        found = results["rules"][rule][name]
        rows.append([label, _settings(found["settings"]), _PARTS[found["part"]], *cells(found)])
    baseline = results["rules"]["tuned"][name]["baseline"]
    rows.append([Span("Ignoring the input", "muted"), "the label frequencies", _PARTS["reporting"], *cells(baseline)])
    columns = ["Chosen by", "Settings", "Rows", "Accuracy", "ECE", "ECE if calibrated", "Brier", "Agreement"]
    return Table(columns, rows, page_columns=["ECE if calibrated"])


def _studies(results: Results) -> Iterator[Section]:
    rules = results["rules"]
    about = (
        "Sets are asked to cover 90% of the reporting half. CoLA's sentences are unlike BLiMP's, so they should get "
        "less support: the AUROC is the chance that a BLiMP sentence has more than a CoLA dev sentence."
    )
    yield Section("Prediction sets and support", [_sets_and_support(rules)], about, link="Sets and support")

    diagrams = [
        Section(_RULES[rule], [Items(_diagrams(rules[rule]), abreast=True)])
        for rule in ("paper_settings", "tuned", "lda")
    ]
    yield Section("Reliability", diagrams, link="Reliability")

    cards = [Section(_RULES[rule], [_transfer(found)], style="card") for rule, found in results["transfer"].items()]
    title = "Do one label set's settings serve another?"
    yield Section(title, [Items(cards, abreast=True)], "Each cell gives accuracy / ECE.", link="Transfer")

    about = (
        "One factor moves while the others stay at the paper's settings for that label set, on all held-out rows. "
        "grid.csv has every combination."
    )
    charts = [_ablation(results["ablations"][factor], factor, measure) for factor in _FACTORS for measure in _MEASURES]
    yield Section("Ablations", [Items(charts, abreast=True)], about, link="Ablations")

    cases = [Section(text, [_case(results, text)], style="card") for text in results["paper"]["cases"]]
    yield Section("The paper's case studies", cases, link="Case studies")


def _sets_and_support(rules: Results) -> Table:
    rows = []
    for rule, name in product(("tuned", "whitened", "lda"), _SETS):
        found = (rules[rule][name]["prediction_sets"] or {}) | (rules[rule][name]["support"] or {})
        keys = "coverage", "mean_size", "auroc", "low_on_blimp", "low_on_cola"
        rows.append([_RULES[rule], _SETS[name], *map(found.get, keys)])
    figures = ["Coverage", "Mean set size", "AUROC of support", "Low support, BLiMP", "Low support, CoLA"]
    return Table(["Datastore", "Label set", *figures], rows)


def _diagrams(by_label_set: Results) -> list[Chart]:
    return [Chart(title, partial(reliability_diagram, by_label_set[name])) for name, title in _SETS.items()]


def _transfer(by_source: Results) -> Table:
    rows = [
        [_SETS[source], *(f"{number(found['accuracy'], 2)} / {number(found['ece'])}" for found in by_target.values())]
        for source, by_target in by_source.items()
    ]
    return Table(["Chosen for", *_SETS.values()], rows)


def _case(results: Results, text: str) -> Table:
    def votes(shares: Mapping[str, float] | None) -> Inline:
        lines = [Span([label, " ", Span(percent(held, 1), "muted")], "below") for label, held in (shares or {}).items()]
        return lines or Span("Not held out in this run", "muted")

    rules = ("paper_settings", "tuned")
    sides = [results["paper"]["cases"][text]]
    sides += [{name: results["rules"][rule][name]["cases"].get(text) for name in _SETS} for rule in rules]
    rows = [[title, *(votes(side[name]) for side in sides)] for name, title in _SETS.items()]
    return Table(["", "The paper's report", *(_RULES[rule] for rule in rules)], rows)


def _settings(settings: Mapping[str, Any]) -> str:
    parts = [f"layer {settings['layer']} {settings['site'].removeprefix('ffn_')}"]
    parts += [settings["pooling"]] if settings.get("pooling", "first") != "first" else []
    parts += [f"joined with layer {one['layer']} {one['pooling']}" for one in settings.get("joined", ())]
    parts += ["half-whitened"] if settings.get("projection") == "whiten" else []
    return ", ".join([*parts, f"K={settings['k']}", f"τ={settings['temperature']:g}"])


def _ablation(curves: Results, factor: str, measure: str) -> Chart:
    """The values are spaced evenly, since those of K and τ are powers and those of the site are names."""
    values: dict[float, object] = dict(enumerate(point["value"] for point in curves["paradigm"]))
    lines = [Line(_SETS[name], [*values], [point[measure] for point in points]) for name, points in curves.items()]
    title, digits = f"{_MEASURES[measure]} by {_FACTORS[factor]}", "{:.3f}".format
    return line_chart(title, lines, _FACTORS[factor], x_format=lambda x: str(values.get(x, "")), y_format=digits)
