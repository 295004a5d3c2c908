"""The views of discovered groups, and of the rows that `select` picked."""

from collections.abc import Sequence
from pathlib import Path

from knn_pipeline.analysis.discovery.results import REGIONS, Discovery, Group, Row, Setup
from knn_pipeline.analysis.results import command, table_name
from knn_pipeline.analysis.selection import Selection
from knn_pipeline.views.blocks import (
    Block,
    Embedded,
    Inline,
    Items,
    Meter,
    Note,
    Paragraph,
    Quote,
    Section,
    Span,
    Steps,
    Table,
    View,
)
from knn_pipeline.views.parts import figure, interval, tags, text_of
from knn_pipeline.views.text import count, nearby, share, shorten

_MOST_GROUPS = 100
_UNPROVEN = (
    "These came nearest, but chance alone gives groups like them. Their rates are too high, since they were picked for "
    "those rates. More rows of their kind would settle it."
)


def discovery_view(found: Discovery, *, saved: Path | None = None, sheet: Path | None = None) -> View:
    """`saved` is the page or JSON file, and `sheet` the rows to label, where they were written."""
    by_errors, groups = found.grouped_by == "errors", found.groups[:_MOST_GROUPS]
    unproven = [
        _overview(found, found.candidates),
        Items([_group(found, group, rank) for rank, group in enumerate(found.candidates, 1)], page_only=True),
    ]
    name = nearby(found.setup.model) if found.setup else None
    model: Inline = ["The model “", Span(shorten(name, 200)), "”"] if name else "A model"
    cards = Items([_group(found, group, rank) for rank, group in enumerate(groups, 1)], most=_MOST_GROUPS)
    lead = Note(headline(found), "bad" if groups and by_errors else "", headline=True)
    return View(
        result=found,
        kind="knn-explain discover",
        title="Where the model is wrong" if by_errors else "Where the model is uncertain",
        lead=[[model, f" was run on the {found.rows:,} rows of ", Span(shorten(found.data, 200)), "."]],
        blocks=[
            Note(note, "warn") if (note := _no_gold(found)) else None,
            Section("", [lead, _overview(found, groups)], link="Overview") if groups else lead,
            Section("Unproven candidates", [Paragraph(_UNPROVEN, "muted"), *unproven]) if found.candidates else None,
            Section("", [cards], link="The groups", page_only=True) if groups else None,
            _after_discover(found, saved=saved, sheet=sheet),
            _how_to_read(found),
            Embedded("discovery", found.model_dump_json),
        ],
    )


def selection_view(selection: Selection, *, out: Path, evaluation: str | None) -> View:
    """`out` is where the rows were written, and `evaluation` the table on which to compare the models afterwards."""
    title = f"Selected {len(selection.rows):,} of the {count(selection.pool_rows, 'row')} of {selection.pool}."
    if selection.near_copies:
        title += f" Skipped {count(selection.near_copies, 'row')} for being too similar to an evaluation row."
    rows: list[list[Inline]] = [
        [t.name, len(t.rows), t.matching, t.example and shorten(t.example, 90)] for t in selection.targets
    ]
    blocks: list[Block] = [Table(["Group or reason", "Selected", "Matching", "Best match"], rows)]
    if others := len(selection.rows) - sum(target.matching for target in selection.targets):
        note = (
            f"The pool has too few rows of the kind asked for, so {others:,} of those selected are only the closest "
            "matches."
        )
        blocks.append(Note(note, "warn"))
    if not selection.evaluation_rows:
        kept_out = f"No row of {' or '.join(selection.kept_out)} was picked. " if selection.kept_out else ""
        blocks.append(Note(f"{kept_out}If you measure on another table, name it with --exclude.", "warn"))
    return View(
        result=selection, title=title, blocks=[*blocks, _after_select(selection, out=out, evaluation=evaluation)]
    )


def _overview(found: Discovery, groups: Sequence[Group]) -> Table:
    rows: list[list[Inline]] = [
        [
            [Span(f"{rank}. ", "muted"), Span(group.name, link=f"#group-{rank}"), _usual(group)],
            len(group.rows),
            figure(group.rate),
            Meter(group.rate.value, (group.rate.low, group.rate.high), "bad"),
            shorten(group.examples[0].passage or group.examples[0].text, 90),
        ]
        for rank, group in enumerate(groups, 1)
    ]
    whole = Meter(found.rate.value, (found.rate.low, found.rate.high), "muted")
    rows.insert(0, [Span("The whole table", "muted"), found.rows, figure(found.rate), whole, ""])
    rate = "Error rate" if found.grouped_by == "errors" else "Uncertain"
    caption = (
        "A group is named by a phrase of its texts, or by what its rows share. Rates have their 95% intervals, "
        "and leave out repeated texts and some rows at a group's edge."
    )
    return Table(["Group", "Rows", rate, "", "Typical row"], rows, caption, most=_MOST_GROUPS + 1)


def _usual(group: Group) -> Span:
    return Span(shorten(group.mistake, 80), "below")


def _group(found: Discovery, group: Group, rank: int) -> Section:
    by_errors = found.grouped_by == "errors"

    def quotes(*, flagged: bool) -> list[Quote]:
        return [_quote(row, is_error=flagged and by_errors) for row in group.examples if row.flagged == flagged]

    mistakes = Table(["", ""], [[shorten(entry.described, 160), entry.rows] for entry in group.confusions[:3]])
    others = quotes(flagged=False)[:2]
    typical = Section(f"Typical {_flagged(found)}", [Items(quotes(flagged=True)[:25], unfolded=5)])
    beside = [
        Section("Commonest mistakes" if by_errors else "Commonest predictions", [mistakes]),
        Section("Distinctive words", [Paragraph(tags(group.words, len(group.words)))]) if group.words else None,
        Section(f"Other rows, {'with no known error' if by_errors else 'where it is surer'}", others)
        if others
        else None,
    ]
    size: Inline = [
        f"{_group_size(found, group)} ",
        Span(share(group.rate.value), "bold"),
        f" ({interval(group.rate)}).",
    ]
    return Section(
        [Span(f"{rank}. ", "muted"), Span(group.name)],
        [Paragraph(size), _checked(group), Items([typical, Section("", beside)], abreast=True)],
        style="card",
        anchor=f"group-{rank}",
    )


def _checked(group: Group) -> Paragraph | None:
    if (one := group.description) is None:
        return None
    verdict = "" if one.holds else " That is too little to name the group by."
    return Paragraph(
        f"A chat model wrote “{shorten(one.sentence, 200)}”, and says that it fits {share(one.fits)} of the group's "
        f"other rows and {share(one.fits_others)} of the rows outside.{verdict}",
        "muted",
    )


def _quote(row: Row, *, is_error: bool) -> Quote:
    about: list[Inline] = ["predicted ", Span(shorten(row.prediction, 80), "bad" if is_error else "")]
    if row.flagged and row.gold is not None:
        about += [", but the answer is ", Span(shorten(row.gold, 80), "good")]
    decided = [("decided by", Span(shorten(row.passage, 200)))] if row.passage else []
    return Quote(text_of(row.text, row.text_pair), about, decided)


def _how_to_read(found: Discovery) -> Section:
    method = (
        "A group's rows are similar in their texts or deciding passages, or share a plain property, a prediction, a "
        "column's value or a reason. Similar rows get permutation tests, and the other kinds Fisher's. All tests are "
        f"corrected for the number of groups tried: if the {_flagged(found)} fall at random, the chance of reporting "
        "any group is at most 5%."
    )
    rate = (
        "A row belongs to one group at most. At the edge of a group of similar rows, a row may be in it only because "
        f"it is one of the {_flagged(found)}. Such rows do not count for the rate."
    )
    if found.independent_rows < found.rows:
        without_gold = ", and rows without gold not at all" if found.grouped_by == "errors" else ""
        rate += f" Near-copies of a text count once{without_gold}, which leaves {found.independent_rows:,} rows."
    name = f"A name says where the {_flagged(found)} are, and not what causes them."
    return Section(
        "How to read this", [Paragraph(text) for text in (method, rate, name)], link="How to read this", page_only=True
    )


def _flagged(found: Discovery) -> str:
    return "errors" if found.grouped_by == "errors" else "uncertain rows"


def headline(found: Discovery) -> str:
    by_errors = found.grouped_by == "errors"
    if not found.groups:
        what = f"model's {count(found.flagged_rows, 'error')}" if by_errors else "model's uncertain rows"
        size, could = count(found.independent_rows, "row"), ""
        if found.detectable_rate:
            such = f"similar rows with {share(found.detectable_rate)} {_flagged(found)}"
            could = f" They are too few to show even a group of {such}."
            if found.detectable_rows:
                could = f" A group of {such} would show from a size of about {found.detectable_rows}."
        return (
            f"No group stands out. The {what} are no more common in any kind of text than chance would explain, "
            f"as far as {size} can show.{could}"
        )
    flagged, rows = sum(g.flagged_rows for g in found.groups), sum(len(g.rows) for g in found.groups)
    worst, several = found.groups[0], len(found.groups) > 1
    return (
        f"{count(len(found.groups), 'group')} {'hold' if several else 'holds'} "
        f"{share(flagged / found.flagged_rows)} of the {_flagged(found)} in "
        f"{share(rows / found.rows)} of the table. {'In the worst, ' if several else 'In '}“{worst.name}”, the "
        f"model is {'wrong' if by_errors else 'uncertain'} on {share(worst.rate.value)} of the rows, against "
        f"{share(found.rate.value)} overall." + (f" The usual error is {worst.mistake}." if by_errors else "")
    )


def _no_gold(found: Discovery) -> str | None:
    if found.uncertain_above is None:
        return None
    return (
        "There is no gold column, so the rows are grouped by the model's uncertainty and not by its errors. A row "
        f"counts as uncertain if the model is under {_confidence(found.uncertain_above)} sure of it, as it is of "
        f"{share(found.rate.value)} of the rows. With --gold-column, the groups are those of real errors."
    )


def _group_size(found: Discovery, group: Group) -> str:
    flagged = "wrong" if found.grouped_by == "errors" else "uncertain"
    text = f"The model is {flagged} on {group.flagged_rows:,} of these {count(len(group.rows), 'row')}"
    if group.tested_rows == len(group.rows):
        return f"{text}, or"
    return f"{text}. Of the {group.tested_rows:,} that count for the rate, that is"


def _after_discover(found: Discovery, *, saved: Path | None, sheet: Path | None) -> Steps:
    steps: list[tuple[str, str | None]] = []
    if found.groups and found.grouped_by == "errors":
        steps.append(
            ("Read each group's typical errors. Where the model is right after all, correct the gold labels.", None)
        )
    if sheet is None:
        steps.append(("To name the reasons yourself, run discover again with --to-label sheet.csv.", None))
    else:
        where = "wherever the suggestion is wrong or missing"
        if not any(group.kind in REGIONS for group in found.groups):
            where = "beside the errors, which come first"
        what = (
            f"In {sheet}, write your own reason {where}. Then build a datastore, so that `report` and `compare` can "
            "break their results down by reason."
        )
        steps.append((what, _build_command(found.setup, sheet)))
    if found.groups and saved is None:
        steps.append(("To read the groups and select rows for them, run discover again with --out groups.html.", None))
    elif found.groups:
        picking = command("select", "POOL", discovery=str(saved), exclude=table_name(found.data), out="selected.csv")
        steps.append(("From a pool of other texts, pick rows like these groups to train on.", picking))
    return Steps(steps)


def _after_select(selection: Selection, *, out: Path, evaluation: str | None) -> Steps:
    flags = {"data": evaluation or "TEST_TABLE", "gold_column": "GOLD", "datastore": nearby(selection.datastore)}
    comparing = command("compare", nearby(selection.model) or "MODEL", "NEW_MODEL", **flags)
    training = f"Label the rows of {out} if they have no labels, add them to your training set, and train again."
    return Steps([(training, None), ("Then see which rows were mended and which broke.", comparing)])


def _confidence(uncertainty: float) -> str:
    digits = next((digits for digits in range(4) if uncertainty >= 0.1 / 10**digits), 4)
    return f"{1 - uncertainty:.{digits}%}"


def _build_command(setup: Setup | None, sheet: Path) -> str:
    """A language model must be asked as it was here."""
    flags: dict[str, str | Sequence[str] | None] = {"model": nearby(setup.model if setup else None) or "MODEL"}
    if prompt := setup.prompt if setup else None:
        length = None if prompt.candidate_labels else str(prompt.max_new_tokens)
        flags |= {"prompt": prompt.template, "candidate_label": prompt.candidate_labels, "max_new_tokens": length}
    flags |= {"text_pair_column": "text_pair" if setup and setup.columns.text_pair else None, "out": "reasons"}
    return command("build", str(sheet), *(["--chat"] if prompt and prompt.chat else []), **flags)
