"""The view of a datastore's check of its own labels."""

from collections.abc import Sequence

from knn_pipeline.analysis.report.results import Check, Copies, LabelSetCheck
from knn_pipeline.views.blocks import Block, Blocks, Inline, Items, Paragraph, Quote, Section, Span, Steps, Table, View
from knn_pipeline.views.parts import facts, similar_rows, tags, text_of
from knn_pipeline.views.text import count, share


def check_view(check: Check) -> View:
    several = len(check.label_sets) > 1
    parts = [Section(name, check_blocks(part), link=name if several else "") for name, part in check.label_sets.items()]
    return View(
        result=check,
        kind="knn-explain check",
        title="Checking the datastore's labels",
        lead=[facts({"Datastore": check.datastore})],
        blocks=[*parts, Steps([(_next_step(check), check.next_command)]) if check.next_command else None],
    )


def check_blocks(check: LabelSetCheck) -> Blocks:
    suspects = Table(
        ["Text", "Stored label", "Neighbours say", "Id", "Odds"],
        [
            [
                text_of(one.row.text, one.row.text_pair),
                tags(one.row.labels),
                tags([one.suggested]),
                str(one.row.id),
                round(one.odds),
            ]
            for one in check.suspects
        ],
        most=25,
        details=[[Quote("", "Its nearest stored rows", similar_rows(one.neighbors))] for one in check.suspects],
    )
    confusions = Table(
        ["Label", "Label", "Overlap"],
        [[tags([one.first]), tags([one.second]), share(one.overlap)] for one in check.confusions],
        most=25,
    )
    cards = [
        _card(
            "Labels that the model cannot tell apart",
            len(check.confusions),
            confusions,
            "For rows with either label, this is the share of the votes for the two labels that goes to the wrong one. "
            "50% is a coin toss, and pairs at 25% or more are listed.",
        ),
        _card(
            "Duplicates with conflicting labels",
            len(check.conflicts),
            _copies(check.conflicts),
            "Texts that are stored more than once, with different labels. Spaces, case, punctuation and accents do not "
            "count.",
        ),
        _card(
            "Copies and near-copies",
            len(check.near_copies),
            _copies(check.near_copies),
            "Texts that are stored more than once, with the same labels. Each copy has a vote of its own.",
        ),
    ]
    return [
        Paragraph(_accuracy(check)),
        _card(
            "Likely wrong labels",
            len(check.suspects),
            suspects,
            "These stored rows get almost no votes for their own label from their neighbours. The clearest cases come "
            "first. Some will be right, and merely hard for this model. Open one to see its neighbours.",
        ),
        Items(cards, abreast=True),
    ]


def _card(title: str, found: int, content: Block, about: str) -> Section:
    return Section([f"{title}: ", Span(found or "none", "muted")], [content], about, style="card")


def _copies(sets: Sequence[Copies]) -> Items:
    def about(one: Copies) -> Inline:
        labels = [[tags([label]), f" × {rows} "] for label, rows in list(one.labels.items())[:6]]
        return [labels, "· stored rows ", ", ".join(map(str, one.ids[:8])), ", …" if one.ids[8:] else ""]

    return Items([Quote(text_of(one.text, one.text_pair), about(one)) for one in sets], most=25)


def check_summary(check: LabelSetCheck) -> str:
    return (
        f"Datastore check: {count(len(check.suspects), 'likely wrong label')}, "
        f"{count(len(check.conflicts), 'conflicting duplicate')}, {count(len(check.near_copies), 'repeated text')}, "
        f"{count(len(check.confusions), 'confusable pair')} of labels."
    )


def _accuracy(check: LabelSetCheck) -> str:
    if not check.checked:
        return "No confirmed row has a neighbour outside its own group and near-copies, so none could be checked."
    which = "each stored row" if check.checked == check.rows else f"{check.checked:,} of the {check.rows:,} stored rows"
    return (
        f"Explaining {which} by the others gives the stored label {share(check.accuracy)} of the time. "
        f"Always saying the commonest label would give it {share(check.baseline)} of the time."
    )


def _next_step(check: Check) -> str:
    if check.sheet is None:
        return "Write these rows to a sheet, in which you can correct them."
    return f"In {check.sheet}, fill in new_label, or put an x under remove. Then apply it."
