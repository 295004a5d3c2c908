"""Cutting an input into passages and words, and putting it together again without some of them."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise

import regex
from sentencex import get_sentence_boundaries

from knn_pipeline.types import Span, TextInput

MOST_PASSAGES = 8
CONTRAST = "but|however|although|though|yet|whereas|except|aber|jedoch|mais|pero|però|maar|но"
_LONGEST_RUN_OF_WORDS = 40

_BLOCK = regex.compile(r"\S+(?:\s{1,40}+\S+)*+")  # No work is spent on longer runs of white space.
_ODD_SPACE = regex.compile(r"[^\S\n]")
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]"
_WORD = regex.compile(rf"[{_UNSPACED}]|{_LETTER}+(?:['’]{_LETTER}+)*|(?=\p{{So}})\X", regex.V1)
# Each match ends where a passage may start. These are the ends of sentences that the library leaves whole, and the
# joints of clauses that need no spaces.
_BREAK = regex.compile(
    r"""\n\s* | [!?;]\s+ | ； | (?:\.\.+|…)\s* | \s[-–—]+\s+
    | (?<=\p{Ll}{3})[.!?]+(?=\p{Lu}[\p{Ll}\s])
    | ,\s*(?=(?i:but)\b)
    | ，(?=但|可是|不过|不過|然而|只是|就是) | (?:が|けど|けれど|けれども|のに)、""",
    regex.VERBOSE,
)
# These also join mere words ("cheap but good"), so they cut only between parts of some length.
_CONJUNCTION = regex.compile(
    rf"""(?<=\S)\s+(?=(?:{CONTRAST})\b) | ,\s*(?=(?:and|while|plus)\b)
    | (?<=\S)\s+(?=(?:and|then)\s(?:it|they|we|then
        | (?:the|its|their|our|my)\s(?:\w+\s){{1,2}}(?:is|are|was|were|has|have|had|did|does|\w+ed))\b)""",
    regex.VERBOSE | regex.IGNORECASE,
)
_COMMA = regex.compile(r",\s+(?!(?:which|who|that|because|so|as|since|if|when|even|like|or)\b)|，", regex.IGNORECASE)
_LEAD_IN = regex.compile(
    rf"\W*(?:(?:{CONTRAST}|and)\s+)?(?:after|before|when|if|since|once|in|on|at|for|as|within|of|to|because|by)\b",
    regex.IGNORECASE,
)
_LEADING_CONJUNCTION = re.compile(rf"(?:{CONTRAST}|and|while|plus)\b,?\s+(?=\S)", re.IGNORECASE)
_JOINTS = ",;-–— "


def split(one: TextInput, *, at_commas: bool) -> list[Span]:
    """An input's passages, in order: its sentences and their clauses, joined until `MOST_PASSAGES` are left."""
    spans = [Span(field, *bounds) for field, text in enumerate(one) if text for bounds in _passages(text, at_commas)]
    while len(spans) > MOST_PASSAGES:
        lengths = [b.end - a.start if a.field == b.field else math.inf for a, b in pairwise(spans)]
        i = lengths.index(min(lengths))
        spans[i : i + 2] = [spans[i]._replace(end=spans[i + 1].end)]
    return spans


def words(one: TextInput, passage: Span) -> list[Span]:
    """A passage's words. In Chinese and Japanese each character counts as one, and so does an emoji."""
    found = _WORD.finditer(one[passage.field] or "", passage.start, passage.end)
    return [Span(passage.field, *word.span()) for word in found]


def _passages(text: str, at_commas: bool) -> Iterator[tuple[int, int]]:
    parts = []
    for block in _BLOCK.finditer(text):
        # The library panics on some white space other than the plain kind.
        found = get_sentence_boundaries("en", _ODD_SPACE.sub(" ", block[0]))
        starts = {block.start() + boundary["start_index"] for boundary in found}
        parts += _cut(text, *block.span(), sorted(starts | set(_ends(_BREAK, text, block.span()))), 1, 1)
    parts = [p for part in parts for p in _cut(text, *part, _ends(_CONJUNCTION, text, part), 2, 3)]
    if at_commas:
        # The first comma of "After a week, it broke" ends a lead-in, which says nothing alone.
        commas = [_ends(_COMMA, text, part)[bool(_LEAD_IN.match(text, *part)) :] for part in parts]
        parts = [p for part, places in zip(parts, commas, strict=True) for p in _cut(text, *part, places, 2, 2)]
    for start, end in (p for part in parts for p in _even_parts(text, *part)):
        piece = text[start:end]
        if piece.strip():
            yield end - len(piece.lstrip()), start + len(piece.rstrip())


def _ends(pattern: regex.Pattern[str], text: str, part: tuple[int, int]) -> list[int]:
    return [found.end() for found in pattern.finditer(text, *part)]


def _cut(text: str, start: int, end: int, places: Sequence[int], before: int, after: int) -> list[tuple[int, int]]:
    """Cut at those of `places` that leave so many words before and after them."""
    starts, places = [start], [place for place in places if start < place < end]
    word_starts = [found.start() for found in _WORD.finditer(text, start, end)] if places else []
    passed = used = 0
    for place in places:
        while passed < len(word_starts) and word_starts[passed] < place:
            passed += 1
        if passed - used >= before and len(word_starts) - passed >= after:
            starts.append(place)
            used = passed
    return list(pairwise([*starts, end]))


def _even_parts(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Cut a long run of words that has no punctuation or conjunction to go by."""
    long = end - start > _LONGEST_RUN_OF_WORDS
    starts = [found.start() for found in _WORD.finditer(text, start, end)] if long else []
    parts = math.ceil(len(starts) / _LONGEST_RUN_OF_WORDS)
    return pairwise([start, *(starts[len(starts) * part // parts] for part in range(1, parts)), end])


def part_read(one: TextInput, characters: Sequence[int]) -> TextInput:
    """The input as far as the model reads each of its texts."""
    return TextInput(one.text[: characters[0]], one.text_pair and one.text_pair[: characters[1]])


def alone(one: TextInput, spans: Sequence[Span], position: int) -> TextInput:
    """The input with one passage as its whole field. The other text of a pair stays, since the task needs both."""
    field = spans[position].field
    return without(one, spans, [i for i, span in enumerate(spans) if span.field == field and i != position])


def without(one: TextInput, spans: Sequence[Span], removed: Collection[int]) -> TextInput:
    return replaced(one, spans, dict.fromkeys(removed, ""))


def replaced(one: TextInput, spans: Sequence[Span], changes: Mapping[int, str]) -> TextInput:
    """The input with other texts in place of the passages at these positions in `spans`."""
    fields = list(one)
    for field in {spans[position].field for position in changes}:
        own = [i for i, span in enumerate(spans) if span.field == field]
        text, pieces = one[field] or "", list[str]()
        for i in own:
            piece = changes.get(i, spans[i].of(one))
            if i not in changes and i > own[0] and i - 1 in changes:
                piece = _opened(piece)
            if i not in changes and i < own[-1] and i + 1 in changes:
                piece = _closed(piece)
            if piece:
                pieces += [piece, text[spans[i].end : spans[i + 1].start] if i < own[-1] else ""]
        fields[field] = "".join(pieces).strip()
    return TextInput(fields[0] or "", fields[1] or None)


def as_sentence(passage: str, *, opened: bool = True) -> str:
    """A passage with a full stop and, if `opened`, with a capital and no leading conjunction."""
    return _closed(_opened(passage) if opened else passage)


def _opened(piece: str) -> str:
    """A clause that has lost what came before it loses its conjunction too."""
    found = _LEADING_CONJUNCTION.match(piece)
    rest = piece[found.end() :] if found else piece
    return rest[:1].upper() + rest[1:]


def _closed(piece: str) -> str:
    if piece[-1] in "，、；":
        return piece[:-1] + "。"
    bare = piece.rstrip(_JOINTS)
    return bare + "." if bare and (bare != piece or (bare[-1].isascii() and bare[-1].isalnum())) else piece
