"""A result in words: the answer as a sentence, and each passage's example."""

import re
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from knn_pipeline.explaining.results import Explanation, Neighbor, Passage, Target

NO_REASONS = (
    "Without a datastore, passages are weighed and no reason is named. Name yours with reasons= (--reason), or build a "
    "datastore from labelled texts with Datastore.build (knn-explain build)."
)
_LONGEST_QUOTE = 200


class Piece(NamedTuple):
    text: str
    is_reason: bool = False


def summary(
    target: Target,
    found: Explanation,
    *,
    is_value: bool,
    unread: str | None,
    quote: str | None,
    guess: str | None,
    idle: Sequence[str],
) -> str:
    """Such as "NEGATIVE, because of broke quickly, in spite of fast delivery."

    Args:
        is_value: Whether the target is a regression's value, which is no verdict.
        unread: The part of the text that the model did not read, in words.
        quote: The passage with the largest effect, if it holds no known reason and far outweighs those that do.
        guess: That passage's reason, if it is likely but not sure enough to state.
        idle: Reasons that the text holds, and that counted little.
    """
    because, despite = found["because"], found["despite"] or []
    said = f"{target['label']} ({target['score']:.2f})" if is_value or not target["predicted"] else target["label"]
    words = ("raised by", "lowered by") if is_value else ("because of", "in spite of")
    ending = "" if unread is None else f", but the model did not read {unread}"
    if not target["predicted"]:
        return f"Not {said}{ending}."
    if because is None:
        like = found["labels"] and "low_support" not in found["warnings"]
        return said + (f", and most like the examples of {found['labels'][0]['label']}" if like else "") + ending + "."
    against = f", {words[1]} {' and '.join(despite)}" if despite else ""
    doubt = " That reason usually goes with another prediction, so the model may be wrong."
    doubt = doubt if "against_prediction" in found["warnings"] else ""
    if because:
        more = "" if quote is None else f" A passage of no known reason counted more: {_quoted(quote)}"
        return f"{said}, {words[0]} {' and '.join(because)}{against}{ending}.{doubt}{more}"
    if is_value and despite and quote is None:
        return f"{said}{against}{ending}."
    if found["beats_chance"] is False:
        cause = "with no reason named, since the stored labels are told apart no better than by chance"
    elif guess is not None:
        cause = "for no reason that is known for sure"
    else:
        cause = "for none of the known reasons"
    sentences = [f"{said}, {cause}{against}{ending}."]
    if quote is not None:
        sentences.append(f"The passage that counted most: {_quoted(quote)}")
    elif len(found["passages"] or ()) > 1:
        sentences.append("No single passage counted much.")
    if guess:
        sentences.append(f"It may be {guess}.")
    if idle:
        sentences.append(f"The text mentions {' and '.join(idle)}, but that counted little.")
    return " ".join(sentences)


def _quoted(text: str) -> str:
    """In quote marks, as the end of a sentence."""
    text = " ".join(text.split()).rstrip(",;，；")
    text = text if len(text) <= _LONGEST_QUOTE else textwrap.wrap(text, _LONGEST_QUOTE)[0] + "…"
    return f"“{text}”" + ("" if text.endswith(tuple(".!?…。！？")) else ".")


def summary_pieces(explanation: Explanation) -> list[Piece]:
    """The summary, cut so that a view can mark the reasons that it states."""
    rest, pieces = explanation["summary"], list[Piece]()
    for name in (*(explanation["because"] or ()), *(explanation["despite"] or ())):
        if found := re.search(rf"(?<= of | by |and ){re.escape(name)}", rest):
            pieces += [Piece(rest[: found.start()]), Piece(name, True)]
            rest = rest[found.end() :]
    return [*pieces, Piece(rest)]


def passage_example(passage: Passage) -> str | None:
    """Of the listed neighbours with the passage's reason, the nearest that reads as a sentence, or else the nearest."""
    texts = [voting_text(row) for row in passage["neighbors"] if passage["reason"] in row["labels"]]
    return min(texts, key=lambda text: text[:1].islower() or text[-1:].isalnum() or text.endswith(","), default=None)


def voting_text(neighbor: Neighbor) -> str:
    """The part of a stored row that voted."""
    span = neighbor.get("passage")
    if span is None:
        return " ".join(filter(None, (neighbor["text"], neighbor["text_pair"])))
    return (neighbor[span["field"]] or "")[span["start"] : span["end"]]
