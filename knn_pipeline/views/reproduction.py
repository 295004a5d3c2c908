"""The view of what `reproduce` found."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from markupsafe import Markup

from knn_pipeline.views.blocks import Chart, Inline, Items, Note, Paragraph, Section, Span, Table, Tiles, View
from knn_pipeline.views.charts import Bar, Line, bar_chart, line_chart, reliability_diagram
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
_FACTORS = {"layer": "Layer", "site": "Site", "k": "K", "temperature": "τ"}
_MEASURES = {"ece": "ECE", "accuracy": "Accuracy"}


def reproduction_view(results: Results) -> View:
    data, paper, model = results["data"], results["paper"], results["model"]
    correlation = (
        f"Matthews correlation on {model['cola_dev_rows']:,} CoLA dev rows; the paper has "
        f"{paper['matthews_correlation']}"
    )
    tiles = [
        (model["matthews_correlation"], correlation),
        (percent(model["blimp_accuracy"]), "of held-out BLiMP sentences are judged rightly"),
        (data["stored"], "sentences are stored"),
        (data["held_out"], f"are held out, {data['reporting']:,} of them in the reporting half"),
    ]
    quick = "This was a quick run on a small part of the data. Its figures cannot be compared with the paper's."
    return View(
        result=results,
        kind="knn-explain reproduce",
        title="Explaining acceptability judgements by nearest neighbours",
        lead=[
            "The experiment of Goto, Deguchi, Kamigaito and Watanabe (IPSJ SIG-NL 261, 2024), beside this package's "
            "own tuning. A CoLA classifier's judgements of BLiMP sentences are explained in three label sets."
        ],
        blocks=[
            Note(quick, "warn") if results["quick"] else None,
            Tiles(tiles),
            _results(results),
            *(replace(section, page_only=True) for section in _studies(results)),
        ],
    )


def _results(results: Results) -> Section:
    about = (
        "The paper's rule takes the grid's lowest ECE on the very rows that it reports, so its ECE is optimistic. The "
        "next two rules choose on one half and report on the other. Our tuning is what build does, and sees only "
        "stored rows. ECE alone proves little, since an answer that ignores the input is calibrated too. Agreement is "
        "how often the model's judgement can be told from the explanation. Ranges are 95% bootstrap intervals over "
        "pairs."
    )
    legend = (
        "“ECE if calibrated” is what chance alone gives a perfectly calibrated predictor with the same confidences on "
        "as many rows. LDA is fitted to the labels, so it shows what the representation holds more than what the model "
        "finds near."
    )
    correlation = (
        f"The classifier's Matthews correlation on CoLA is {results['model']['matthews_correlation']:.3f}, and the "
        f"paper's is {results['paper']['matthews_correlation']}."
    )
    cards = [
        Section(f"{title} ({results['data']['labels'][name]})", [_by_rule(results, name)], style="card")
        for name, title in _SETS.items()
    ]
    return Section(
        "Results", [Paragraph(correlation), *cards, Paragraph(legend, "small", page_only=True)], about, link="Results"
    )


def _by_rule(results: Results, name: str) -> Table:
    def cells(found: Results) -> Iterator[Inline]:
        for key, digits in {"accuracy": 3, "ece": 4, "ece_if_calibrated": 4, "brier": 3, "agreement": 3}.items():
            ends = found.get("intervals", {}).get(key)
            yield [
                number(found.get(key), digits),
                Span(Span("{:.3f}–{:.3f}".format(*ends), "muted"), "below") if ends else "",
            ]

    paper = results["paper"]
    rows = [
        [
            Span("The paper's report", "muted"),
            _settings(paper["settings"][name]),
            "its 5%",
            *cells({"ece": paper["ece"][name]}),
        ]
    ]
    for rule, label in _RULES.items():
        found = results["rules"][rule][name]
        rows.append([label, _settings(found["settings"]), _PARTS[found["part"]], *cells(found)])
    baseline = results["rules"]["tuned"][name]["baseline"]
    rows.append([Span("Ignoring the input", "muted"), "the label frequencies", _PARTS["reporting"], *cells(baseline)])
    columns = ["Chosen by", "Settings", "Rows", "Accuracy", "ECE", "ECE if calibrated", "Brier", "Agreement"]
    return Table(columns, rows, page_columns=["ECE if calibrated"])


def _studies(results: Results) -> Iterator[Section]:
    rules, grid = results["rules"], results["grid"]
    about = (
        "Sets are asked to cover 90% of the reporting half. CoLA's sentences are unlike BLiMP's, so they should get "
        "less support: the AUROC is the chance that a BLiMP sentence has more than a CoLA dev sentence."
    )
    yield Section("Prediction sets and support", [_sets_and_support(rules)], about, link="Sets and support")

    def diagrams(rule: str) -> Items:
        draw = {
            title: partial(reliability_diagram, rules[rule][name]["reliability"], title=f"{_RULES[rule]}: {title}")
            for name, title in _SETS.items()
        }
        return Items([Chart(title, one) for title, one in draw.items()], abreast=True)

    by_rule = [Section(_RULES[rule], [diagrams(rule)]) for rule in ("paper_settings", "tuned", "lda")]
    yield Section("Reliability", by_rule, link="Reliability")

    cards = [
        Section(_RULES[rule], [_transfer(by_source)], style="card") for rule, by_source in results["transfer"].items()
    ]
    title = "Do one label set's settings serve another?"
    yield Section(title, [Items(cards, abreast=True)], "Each cell gives accuracy / ECE.", link="Transfer")

    charts = [
        Chart(f"{name} by {title if len(title) == 1 else title.lower()}", partial(_ablation, results, factor, measure))
        for factor, title in _FACTORS.items()
        for measure, name in _MEASURES.items()
    ]
    about = (
        "One factor moves while the others stay at the paper's settings for that label set, on all held-out rows. "
        "grid.csv has every combination."
    )
    yield Section("Ablations", [Items(charts, abreast=True)], about, link="Ablations")

    cases = [Section(text, [_case(results, text)], style="card") for text in results["paper"]["cases"]]
    yield Section("The paper's case studies", cases, link="Case studies")

    differences = [
        "The slides give a 95:5 split but not its rule. We hold out the first 5% of each paradigm's pairs, which "
        "includes both case studies.",
        f"{results['data']['held_out_also_stored']:,} held-out sentence(s) also occur among the stored rows. We leave "
        "those copies out of their neighbours.",
        "The FFN's input is the tensor that enters its first linear layer. Its output is the whole block's, after the "
        "residual sum and the norm.",
        "BLiMP's two s-selection paradigms count as argument structure, which makes 12 phenomena.",
        "Error types drop ERRANT's R:, M: and U: prefixes, and several are joined into one label. A pair in which "
        "ERRANT finds no edit is CORRECT.",
        "ECE is taken over the top label, the null label included.",
    ]
    about = (
        "Our source is the authors' slides. The classifier is not theirs, so the best layer and the scale of its "
        "distances can differ. These details are our reading."
    )
    yield Section("Where this differs from the paper", [*map(Paragraph, differences)], about, link="Differences")

    memory = grid["peak_memory_bytes"]
    costs = [
        (f"{number(grid['encoding_pass_seconds'], 0)} s", "one encoding pass"),
        (f"{number(grid['total_seconds'], 0)} s", "the whole grid, that pass included"),
        (f"{number(memory and memory / 1e9, 1)} GB", "peak resident memory until the grid was done"),
    ]
    about = (
        f"The grid's {grid['settings']:,} settings, on {grid['hardware']}, at {grid['precision']} precision. A dash "
        "means that encoding was resumed, or that the system does not tell."
    )
    yield Section("Cost", [Tiles(costs)], about, link="Cost")


def _sets_and_support(rules: Results) -> Table:
    rows = []
    for rule in ("tuned", "whitened", "lda"):
        for name, title in _SETS.items():
            sets, support = (rules[rule][name][key] or {} for key in ("prediction_sets", "support"))
            low = [percent(support.get(key)) for key in ("low_on_blimp", "low_on_cola")]
            rows.append(
                [
                    _RULES[rule],
                    title,
                    sets.get("coverage"),
                    number(sets.get("mean_size"), 2),
                    support.get("auroc"),
                    *low,
                ]
            )
    figures = ["Coverage", "Mean set size", "AUROC of support", "Low support, BLiMP", "Low support, CoLA"]
    return Table(["Datastore", "Label set", *figures], rows)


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
    rows = [
        [
            title,
            votes(results["paper"]["cases"][text][name]),
            *(votes(results["rules"][rule][name]["cases"].get(text)) for rule in rules),
        ]
        for name, title in _SETS.items()
    ]
    return Table(["", "The paper's report", *(_RULES[rule] for rule in rules)], rows)


def _settings(settings: Mapping[str, Any]) -> str:
    parts = [f"layer {settings['layer']} {settings['site'].removeprefix('ffn_')}"]
    parts += [settings["pooling"]] if settings.get("pooling", "first") != "first" else []
    parts += [f"joined with layer {one['layer']} {one['pooling']}" for one in settings.get("joined", ())]
    parts += ["half-whitened"] if settings.get("projection") == "whiten" else []
    return ", ".join([*parts, f"K={settings['k']}", f"τ={settings['temperature']:g}"])


def _ablation(results: Results, factor: str, measure: str) -> Markup:
    curves = {title: results["ablations"][factor][name] for name, title in _SETS.items()}
    title = f"{_MEASURES[measure]} by {_FACTORS[factor]}"
    if factor == "site":
        bars = [
            Bar(f"{name}, {point['value']}", point[measure], colour="accent" if i else "violet")
            for name, points in curves.items()
            for i, point in enumerate(points)
        ]
        return bar_chart(bars, title=title, value_format=number)
    # K and τ are spaced evenly on a log scale, so each value gets its place in the list.
    values = [point["value"] for point in next(iter(curves.values()))]
    lines = [Line(name, range(len(values)), [point[measure] for point in points]) for name, points in curves.items()]
    return line_chart(
        lines,
        title=title,
        x_label=_FACTORS[factor],
        x_format=lambda place: f"{values[int(place)]:g}" if place in range(len(values)) else "",
        value_format=lambda value: number(float(value), 2 if measure == "accuracy" else 3),
    )
