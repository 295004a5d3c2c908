"""A name for a group of texts: a phrase of theirs, grown from the words that set them apart."""

import math
import textwrap
from collections import Counter
from collections.abc import Collection, Sequence

import regex
from icu4py.breakers import WordBreaker

from knn_pipeline.types import TextInput

_READ_CHARACTERS = 2_000
_TELLING_WORDS, _PHRASE_WORDS, _QUOTED_CHARACTERS = 8, 6, 60
# A name is in this share of the group's texts. A phrase grows while it keeps the second share of its first word's.
_COVERED, _KEPT = 0.25, 0.45
_WORD = regex.compile(r"\p{L}[\p{L}\p{M}']{0,29}")
_ENDING = regex.compile(r"\p{Hiragana}{1,2}")  # In Japanese these are particles and endings.
# These neither tell a group apart, nor start or end its name.
_FILLERS = {"a", "an", "the", "my", "our", "your", "i", "is", "was", "to", "of", "and", "for", "it", "in"}


class Vocabulary:
    """How common each word is in a table, or in a fair sample of it."""

    def __init__(self, inputs: Sequence[TextInput]) -> None:
        self._counts, self._rows = _counts(inputs), len(inputs)

    def telling_words(self, inputs: Sequence[TextInput]) -> list[str]:
        """The words that many of these texts have and few others do, most telling first."""
        from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

        scores = {}
        for word, count in _counts(inputs).items():
            share = count / len(inputs)
            lift = share / ((self._counts[word] + 1) / (self._rows + 1))
            # "not" or "but" can be just what a group has in common, but then it is in much of the group.
            is_plain = word.partition("'")[0] in ENGLISH_STOP_WORDS and not word.endswith("n't")
            if count > 1 and lift > 1.5 and word not in _FILLERS and (not is_plain or (share >= 0.4 and lift > 2)):
                scores[word] = share * math.log(lift) / (2 if is_plain else 1)
        words: list[str] = []
        for word in sorted(scores, key=lambda word: (-scores[word], word)):
            if not any(_same_stem(word, other) for other in words):
                words.append(word)
            if len(words) == _TELLING_WORDS:
                break
        return words


def name_of(words: Sequence[str], texts: Sequence[TextInput], taken: Collection[str]) -> str:
    """A name that is not `taken`: a phrase around one of the `words`, or else one of the first, typical `texts`."""
    pieces = list(map(_pieces, texts))
    names = [_phrase(word, pieces) for word in words if sum(word in one for one in pieces) >= _COVERED * len(texts)]
    typical = " ".join(min((one.text for one in texts[:3]), key=len).split())
    start, *rest = textwrap.wrap(typical, _QUOTED_CHARACTERS) or [""]
    names.append(start + "…" * bool(rest))
    return next((name for name in names if name not in taken), f"{names[0]} ({len(taken) + 1})")


def _phrase(word: str, texts: Sequence[list[str]]) -> str:
    """The word with those that usually stand beside it."""
    places = [(one, one.index(word), one.index(word) + 1) for one in texts if word in one]
    least = max(_KEPT * len(places), 2)
    for _ in range(_PHRASE_WORDS - 1):
        longer: dict[str, list[tuple[list[str], int, int]]] = {}
        for one, start, end in places:
            before, after = start - 1 - (one[start - 1 : start] == [" "]), end + 1 + (one[end : end + 1] == [" "])
            for new, bounds in ((before, (before, end)), (after - 1, (start, after))):
                if 0 <= new < len(one) and _WORD.fullmatch(one[new]):
                    longer.setdefault("".join(one[slice(*bounds)]), []).append((one, *bounds))
        if len(best := max(longer.values(), key=len, default=[])) < least:
            break
        places = best
    one, start, end = places[0]
    kept = [i for i in range(start, end) if one[i] == word or one[i] not in {" ", *_FILLERS}]
    return "".join(one[kept[0] : kept[-1] + 1])


def _pieces(one: TextInput) -> list[str]:
    """The text in lower case, cut into words and what lies between them. ICU also finds words in unspaced scripts."""
    text = " ‖ ".join(" ".join(part[:_READ_CHARACTERS].split()) for part in one if part)
    return list(WordBreaker(text.lower().replace("’", "'"), "en"))


def _counts(inputs: Sequence[TextInput]) -> Counter[str]:
    """In how many of the texts each word stands."""
    counts = Counter(piece for one in inputs for piece in set(_pieces(one)))
    return Counter({word: n for word, n in counts.items() if _is_word(word)})


def _is_word(piece: str) -> bool:
    return len(piece) > piece.isascii() and bool(_WORD.fullmatch(piece)) and not _ENDING.fullmatch(piece)


def _same_stem(first: str, second: str) -> bool:
    """Such as "card" and "cards", or "charge" and "charging"."""
    shorter, longer = sorted((first, second), key=len)
    stem = shorter.removesuffix("e")
    return longer == shorter + "s" or (len(stem) > 3 and longer.startswith(stem) and len(longer) - len(stem) <= 3)
