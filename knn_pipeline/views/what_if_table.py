"""The view of `what_if_table`."""

from knn_pipeline.analysis.what_if_table import TableWhatIf
from knn_pipeline.views.blocks import Items, Note, Paragraph, Quote, Section, Span, View
from knn_pipeline.views.parts import facts, with_interval
from knn_pipeline.views.text import count, p_value, shorten


def what_if_table_view(result: TableWhatIf) -> View:
    largest = sorted(result.score_changes.items(), key=lambda item: -abs(item[1]))[:3]
    notes = {
        "The mean change of the scores is " + ", ".join(f"{gap:+.3f} for {name}" for name, gap in largest): largest,
        f"{count(result.skipped, 'row')} lacked the reason, or had no other passage": result.skipped,
        f"The datastore has too few passages of no reason, so the control adds those of “{result.control_reason}”, "
        "which moves the model least": result.control_reason,
    }
    quotes = [
        Quote(Span(shorten(one.edited, 400)), [f"Row {one.row:,} · ", Span(one.before), " → ", Span(one.after)], was)
        for one in result.examples
        for was in [[("was", Span(shorten(one.text, 400)))]]
    ]
    return View(
        result=result,
        kind="knn-explain what-if",
        title=f"{_edit(result)} {'matters' if result.matters else 'is not shown to matter'}",
        lead=[facts({"Inputs": result.data})],
        blocks=[
            Note(headline(result), "bad" if result.matters else "", headline=True),
            *(Paragraph(f"{note}.", "muted") for note, applies in notes.items() if applies),
            Section("Predictions that changed", [Items(quotes, unfolded=5)]) if quotes else None,
        ],
    )


def headline(result: TableWhatIf) -> str:
    return (
        f"{_edit(result)} changes the prediction for {with_interval(result.changed)} of {count(result.rows, 'row')}. "
        f"Edits of like size without that reason change {with_interval(result.control)} ({p_value(result.p_value)})."
    )


def _edit(result: TableWhatIf) -> str:
    if result.add and result.remove:
        return f"Replacing “{result.remove}” with “{result.add}”"
    return f"Adding “{result.add}”" if result.add else f"Removing “{result.remove}”"
