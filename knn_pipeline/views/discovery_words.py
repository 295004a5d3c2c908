"""What `discover` and `select` say in sentences, the same on the page and in the terminal."""

import shlex
from pathlib import Path
from typing import NamedTuple

from knn_pipeline.analysis.discovery.results import Discovery, Group, Mistake
from knn_pipeline.analysis.selection import Selection
from knn_pipeline.views.report_words import count, share


class Step(NamedTuple):
    """What to do next. Words in capitals in the command are for the reader to fill in."""

    what: str
    command: str | None = None


def title(found: Discovery) -> str:
    return "Where the model is wrong" if found.grouped_by == "errors" else "Where the model is uncertain"


def headline(found: Discovery) -> str:
    by_errors = found.grouped_by == "errors"
    if not found.groups:
        what = f"model's {count(found.flagged_rows, 'error')}" if by_errors else "model's uncertain rows"
        return (
            f"No group stands out. The {what} are no more common in any kind of text than chance would explain, "
            f"as far as {count(found.independent_rows, 'row')} can show."
        )
    flagged, rows = sum(g.flagged_rows for g in found.groups), sum(len(g.rows) for g in found.groups)
    worst, several = found.groups[0], len(found.groups) > 1
    return (
        f"{count(len(found.groups), 'group')} of similar rows {'hold' if several else 'holds'} "
        f"{share(flagged / found.flagged_rows)} of the {'errors' if by_errors else 'uncertain rows'} in "
        f"{share(rows / found.rows)} of the table. {'In the worst, ' if several else 'In '}“{worst.name}”, the "
        f"model is {'wrong' if by_errors else 'uncertain'} on {share(worst.rate.value)} of the rows, against "
        f"{share(found.rate.value)} overall."
    )


def no_gold(found: Discovery) -> str | None:
    if found.uncertain_above is None:
        return None
    return (
        "There is no gold column, so the rows are grouped by the model's uncertainty and not by its errors. A row "
        f"counts as uncertain if the model is under {_confidence(found.uncertain_above)} sure of it, as it is of "
        f"{share(found.rate.value)} of the rows. With --gold-column, the groups are those of real errors."
    )


def method(found: Discovery) -> str:
    flagged = "errors" if found.grouped_by == "errors" else "uncertain rows"
    return (
        "A group is a set of rows that lie close together in the model's own hidden layers. Groups are found on two "
        "thirds of the rows and tested on the other third, and small ones get a permutation test. Both tests are "
        f"corrected for the number of groups tried: if the {flagged} fall at random, the chance of reporting any "
        "group is at most 5%."
    )


def mistake(entry: Mistake) -> str:
    return f"predicted {entry.prediction}" if entry.gold is None else f"{entry.gold} mistaken for {entry.prediction}"


def group_size(found: Discovery, group: Group) -> str:
    flagged = "wrong" if found.grouped_by == "errors" else "uncertain"
    text = f"The model is {flagged} on {group.flagged_rows:,} of these {count(len(group.rows), 'row')}"
    if group.tested_rows == len(group.rows):
        return f"{text}, or"
    return f"{text}. Of the {group.tested_rows:,} that count for the rate, that is"


def after_discover(found: Discovery, *, saved: Path | None, sheet: Path | None) -> list[Step]:
    """`saved` is the page or JSON file, and `sheet` the rows to label, where they were written."""
    setup, steps = found.setup, []
    model = [*_flag("--model", model_name(setup.model if setup else None)), *_model_flags(found)]
    if sheet is None:
        steps.append(Step("To name the reasons yourself, run discover again with --to-label sheet.csv."))
    else:
        pair = _flag("--text-pair-column", "text_pair" if setup and setup.columns.text_pair else None)
        what = (
            f"In {sheet}, write your own reason wherever the suggestion is wrong or missing. Then build a datastore, "
            "so that `report` and `compare` can break their results down by reason."
            if found.groups
            else f"In {sheet}, write a reason beside the rows that have one. Then build a datastore for `report`."
        )
        steps.append(Step(what, _command("build", str(sheet), *model, *pair, "--out", "reasons")))
    if found.groups and saved is None:
        steps.append(Step("To read the groups and select rows for them, run discover again with --out groups.html."))
    elif found.groups:
        arguments = ["POOL", "--discovery", str(saved), "--exclude", _table(found.data), "--out", "selected.csv"]
        what = "From a pool of other texts, pick rows like these groups to train on."
        steps.append(Step(what, _command("select", *arguments)))
    return steps


def selected(selection: Selection) -> str:
    text = f"Selected {len(selection.rows):,} of the {count(selection.pool_rows, 'row')} of {selection.pool}."
    if selection.near_copies:
        text += f" Skipped {count(selection.near_copies, 'row')} for being too similar to an evaluation row."
    return text


def selection_notes(selection: Selection) -> list[str]:
    notes = []
    if stand_ins := len(selection.rows) - sum(target.matching for target in selection.targets):
        notes.append(
            f"The pool has too few rows of the kind asked for, so {stand_ins:,} of those selected are only the closest "
            "matches."
        )
    if not selection.evaluation_rows:
        notes.append("No evaluation table was named. Name yours with --exclude, to keep its rows out of training.")
    return notes


def after_select(selection: Selection, *, out: Path, evaluation: str | None) -> list[Step]:
    arguments = [model_name(selection.model), "NEW_MODEL", "--data", evaluation or "TEST_TABLE"]
    arguments += ["--gold-column", "GOLD", *_flag("--datastore", selection.datastore and _nearby(selection.datastore))]
    return [
        Step(f"Label the rows of {out} if they have no labels, add them to your training set, and train again."),
        Step("Then see which rows were mended and which broke.", _command("compare", *arguments)),
    ]


def model_name(model: str | None) -> str:
    return _nearby(model) if model else "MODEL"


def _nearby(name: str) -> str:
    """A path below the working directory, as a person would type it."""
    return str(Path(name).relative_to(Path.cwd())) if Path.cwd() in Path(name).parents else name


def _confidence(uncertainty: float) -> str:
    digits = next((digits for digits in range(4) if uncertainty >= 0.1 / 10**digits), 4)
    return f"{1 - uncertainty:.{digits}%}"


def _model_flags(found: Discovery) -> list[str]:
    """A language model must be asked as it was here."""
    prompt = found.setup and found.setup.prompt
    if not prompt:
        return []
    answers = [word for label in prompt.candidate_labels for word in ("--candidate-label", label)]
    length = [] if answers else ["--max-new-tokens", str(prompt.max_new_tokens)]
    return ["--prompt", prompt.template, *(["--chat"] if prompt.chat else []), *answers, *length]


def _table(name: str) -> str:
    """Data in memory and standard input have names that no command can use."""
    return "TEST_TABLE" if name.startswith("the ") or name == "standard input" else name


def _flag(flag: str, value: str | None) -> list[str]:
    return [] if value is None else [flag, value]


def _command(*words: str) -> str:
    return shlex.join(["knn-explain", *words])
