"""What annotation tools export, read as their authors mean it: Label Studio, Argilla, Prodigy and fastText."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from knn_pipeline.errors import DataError

FASTTEXT_PREFIX = "__label__"
_FASTTEXT_LABEL = re.compile(rf"(?<!\S){FASTTEXT_PREFIX}(\S+)\s*")
WITHDRAWN = ("discarded", "draft", "pending")


def fasttext_record(line: str) -> dict[str, object]:
    """Labels usually open the line, but may stand anywhere in it."""
    return {"text": _FASTTEXT_LABEL.sub("", line).rstrip(), "label": _FASTTEXT_LABEL.findall(line)}


def nested_form(record: Mapping[str, Any]) -> str | None:
    """The tool, if the record is one that holds its texts and its answers a level down."""
    if isinstance(record.get("data"), Mapping) and isinstance(record.get("annotations"), list):
        return "Label Studio"
    if isinstance(record.get("fields"), Mapping) and isinstance(record.get("responses"), Mapping):
        return "Argilla"
    return None


def questions(record: Mapping[str, Any]) -> dict[str, list[object]]:
    """A cell for each question of a nested record: the labels if all gave the same, or else each one's response."""
    given: dict[str, list[list[object]]] = {}
    if (form := nested_form(record)) == "Argilla":
        given = {name: submitted(responses) for name, responses in record["responses"].items()}
    elif form == "Label Studio":
        for annotation in _mappings(record["annotations"]):
            own: dict[str, list[object]] = {}
            for result in _mappings(annotation.get("result")):
                if (chosen := choices(result.get("value"))) is not None:
                    own.setdefault(str(result.get("from_name")), []).extend(chosen)
            for name, labels in own.items():
                given.setdefault(name, []).extend([] if annotation.get("was_cancelled") else [labels])
    return {
        name: each[0] if each and each.count(each[0]) == len(each) else [{"value": labels} for labels in each]
        for name, each in given.items()
    }


def flattened(record: Mapping[str, Any], asked: Iterable[Any] = ()) -> Mapping[str, Any]:
    """A nested record with a column more for each of its texts and questions.

    A question that was `asked` anywhere in the export is blank where nobody answered, even if the task was imported
    with a guess of that name.
    """
    if (form := nested_form(record)) is None:
        return record
    answered = {name: cell or None for name, cell in questions(record).items()}
    return {**record["fields" if form == "Argilla" else "data"], **dict.fromkeys(asked), **answered, **record}


def choices(value: object) -> list[object] | None:
    """The labels in a value of Label Studio's, or None if it is not one. A path in a taxonomy is one label."""
    if not isinstance(value, Mapping):
        return None
    if isinstance(paths := value.get("taxonomy"), list):
        return [" > ".join(map(str, path)) if isinstance(path, list) else path for path in paths]
    return next((value[key] for key in ("choices", "labels") if isinstance(value.get(key), list)), None)


def are_responses(cell: object) -> bool:
    """Whether a cell lists each person's answer, in Argilla's nested form."""
    return any("value" in item for item in _mappings(cell))


def paired(values: object, statuses: object) -> list[object] | None:
    """The responses in Argilla's flat columns, which list each person's value and each one's status."""
    values = values if isinstance(values, list) else [] if values is None else [values]
    statuses = statuses if isinstance(statuses, list) else [statuses] * len(values)
    if values and len(values) != len(statuses):
        raise DataError(
            f"Expected a status for each of {len(values)} responses, but found {len(statuses)}. Export them again."
        )
    return [{"value": value, "status": status} for value, status in zip(values, statuses, strict=False)] or None


def submitted(responses: object) -> list[list[object]]:
    """What each person answered, in those of Argilla's responses that were submitted."""
    values = [one.get("value") for one in _mappings(responses) if one.get("status") not in WITHDRAWN]
    return [value if isinstance(value, list) else [value] for value in values if value is not None]


def majority(each: Sequence[Sequence[str]], *, one_choice: bool) -> tuple[str, ...] | None:
    """The most chosen label or, where each may choose several, those that over half chose. None for a tie."""
    votes = Counter(label for labels in each for label in labels)
    if one_choice:
        top = votes.most_common(2)
        return None if not top or (len(top) == 2 and top[0][1] == top[1][1]) else (top[0][0],)
    if len(each) / 2 in votes.values():
        return None
    return tuple(label for label, count in votes.items() if count > len(each) / 2)


def _mappings(items: object) -> Iterable[Mapping[str, Any]]:
    return (item for item in items if isinstance(item, Mapping)) if isinstance(items, list) else ()
