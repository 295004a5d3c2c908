"""Cutting an input into passages and words, and putting it together again without some of them.

A library finds the sentences. The rules here mend its usual mistakes in users' texts, and cut sentences into clauses.
Where a rule is in doubt it does not cut, since half a clause can say the opposite of the whole.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise

import regex
from sentencex import get_sentence_boundaries

from knn_pipeline.types import Span, TextInput

CONTRAST = "but|however|although|though|yet|whereas|except|aber|jedoch|mais|pero|però|maar|но"
_LONGEST_RUN_OF_WORDS = 40
_WRAPPED_LINE = 50  # characters; a line that a program broke is rarely shorter

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]"
_WORD = regex.compile(rf"[{_UNSPACED}]|{_LETTER}+(?:['’]{_LETTER}+)*|(?=\p{{So}})\X", regex.V1)
_BLOCK = regex.compile(r"\S+(?:\s{1,40}+\S+)*+")  # No work is spent on longer runs of white space.
# These become spaces before sentences are sought. The library never cuts between quote marks or brackets, even unpaired
# ones, and it panics on some kinds of white space. The rest are full stops and semicolons that end nothing.
_HIDDEN = regex.compile(
    r"""[^\S\n ] | ["\p{Pi}\p{Ps}\p{Pe}»”›] | (?<!\w)['’] | ['’](?!\w)
    | (?<=&\#?\w{2,8});
    | (?<=\b(?i:approx|appr|ca|est|min|max|incl|excl|avg|qty|nr|bzw|mins|hrs|wks|oz|lbs?|ft))\.(?=\s+[\d\p{Ll}\p{Sc}])
    | (?<=\b(?i:am|im|vom|zum|zur|beim|seit|bis|ab|de[mnrs]|das)\s\d{1,2})\.(?=\s)""",
    regex.VERBOSE,
)
_SOMETHING = regex.compile(r"\S")
_OPENING = regex.compile(r"""(?r)(?:«\s|[\p{Ps}\p{Pi}]|(?<=\s)["'])*""")
_LINE_BREAK = regex.compile(r"(?<=[^\s.!?:;…。！？]) *\n *(?=\p{L}|\d+(?![\d.)]))(?!\w+:)")
# Each match ends where a passage may start. These are the ends of sentences that the library leaves whole, and the
# joints of clauses that need no spaces.
_BREAK = regex.compile(
    r"""\n\s* | [!?;]\s+ | (?<=\p{L});(?=\p{L}) | ； | (?:\.\.+|…)\s*
    | (?<=\p{Ll}{3})[.!?]+(?=\p{Lu}[\p{Ll}\s]) | (?<=\b\p{Ll}{4,20}\s\p{Lu})\.\s+(?=\p{Lu}\p{Ll})
    | (?<=\p{L}{2})\.\s+(?=(?:I|It|We|They|The|This|There|My|But)\b(?!\.)) | (?<=\b(?:OK|May))\.\s+(?=\p{Lu})
    | ,\s*(?=(?i:but)\b) | (?<=\p{Thai})\s+(?=\p{Thai}{4})
    | ，(?=但|可是|不过|不過|然而|只是|就是) | (?:が|けど|けれど|けれども|のに)、""",
    regex.VERBOSE,
)
# These also join mere words ("cheap but good"), so they cut only between parts of some length.
_CONJUNCTION = regex.compile(
    rf"""(?<=\S)(?<!\b(?:nothing|anything|everything|all|even|as))\s+(?=(?!yet)(?:{CONTRAST})\b)
    | ,\s*(?=(?:and|while|plus|yet)\b) | (?<=\S)\s+(?=even\sthough\b|(?:and\s)?yet\s(?:it|they|we|i|the)\b)
    | (?<=[^\d\s])\s+[-–—]+\s+ | \s[-–—]+\s+(?=[^\d\s\p{{Sc}}])
    | (?<=\S)\s+(?=(?:and|then)\s(?:it|they|we|then
        | (?:the|its|their|our|my)\s(?:\w+\s){{1,2}}(?:is|are|was|were|has|have|had|did|does|\w+ed))\b)""",
    regex.VERBOSE | regex.IGNORECASE,
)
_COMMA = regex.compile(
    r"(?i)(?<!however),\s+(?!(?:which|who|that|because|so|as|since|if|when|even|like|or|is|are|was|were)\b)|，"
)
_LEAD_IN = regex.compile(
    rf"\W*(?:(?:{CONTRAST}|and)\s+)?(?:after|before|when|if|since|once|in|on|at|for|as|within|of|to|because|by)\b",
    regex.IGNORECASE,
)
_NEGATION = regex.compile(r"(?r)\b(?:not|never|no|ever|nor)\b[^,]{0,10},\s*|n['’]t,\s*", regex.IGNORECASE)
# The comma of "a dark, loud hall" lies between adjectives. That of "it was a mess, the door stuck" does not.
_ADJECTIVES = regex.compile(
    r"(?<=\ban?\s(?:very\s)?\w+,\s+)(?!(?:the|its?|we|i|they|you|there|this|my|our|an?|all|no|not|and|but)\b)",
    regex.IGNORECASE,
)
# Such a part is only the start of "the food and the service were poor", and alone it would read as praise.
_BARE_SUBJECT = regex.compile(r" *(?:(?:but|and|both) )*(?:the|our|my|their) \w+[ ,–—-]*", regex.IGNORECASE)
_LEADING_CONJUNCTION = regex.compile(rf"(?:{CONTRAST}|and|while|plus)\b,?\s+(?=\S)", regex.IGNORECASE)
_JOINTS = ",;-–— "


def split(one: TextInput, *, at_commas: bool) -> list[Span]:
    """An input's passages, in order: its sentences and their clauses."""
    return [Span(field, *bounds) for field, text in enumerate(one) if text for bounds in _passages(text, at_commas)]


def words(one: TextInput, passage: Span) -> list[Span]:
    """A passage's words. In Chinese and Japanese each character counts as one, and so does an emoji."""
    found = _WORD.finditer(one[passage.field] or "", passage.start, passage.end)
    return [Span(passage.field, *word.span()) for word in found]


def _passages(text: str, at_commas: bool) -> Iterator[tuple[int, int]]:
    for block in _BLOCK.finditer(text):
        for sentence in _sentences(block[0]):
            for start, end in _clauses(block[0], sentence, at_commas):
                if (piece := block[0][start:end]).strip():
                    yield block.start() + end - len(piece.lstrip()), block.start() + start + len(piece.rstrip())


def _sentences(text: str) -> list[tuple[int, int]]:
    plain = "\n\n".join(map(_unwrapped, _HIDDEN.sub(" ", text).split("\n\n")))
    starts = {boundary["start_index"] for boundary in get_sentence_boundaries("en", plain)}
    starts.update(_ends(_BREAK, plain, (0, len(plain))))
    # A closing mark stays with the sentence before it, and an opening one goes with the sentence after it.
    firsts = (found.start() for start in starts if (found := _SOMETHING.search(plain, start)))
    opened = {found.start() for first in firsts if (found := _OPENING.match(text, 0, first))}
    return _cut(text, 0, len(text), sorted(opened), 1, 1)


def _unwrapped(paragraph: str) -> str:
    """The paragraph with spaces for the line breaks inside its sentences. The lines of a list stay apart."""
    ends_as_sentence = paragraph.rstrip().endswith((".", "!", "?"))

    def joint(found: regex.Match[str]) -> str:
        line = found.start() - paragraph.rfind("\n", 0, found.start())
        is_long, goes_on = line > _WRAPPED_LINE, not paragraph[found.end()].isupper()
        return " " * len(found[0]) if is_long + goes_on + ends_as_sentence >= 2 else found[0]

    return _LINE_BREAK.sub(joint, paragraph)


def _clauses(text: str, sentence: tuple[int, int], at_commas: bool) -> Iterator[tuple[int, int]]:
    for part in _cut(text, *sentence, _ends(_CONJUNCTION, text, sentence), 2, 3):
        commas = []
        if at_commas or len(_WORD.findall(text, *part)) > _LONGEST_RUN_OF_WORDS:
            # The first comma of "After a week, it broke" ends a lead-in, which says nothing alone.
            commas = _ends(_COMMA, text, part)[bool(_LEAD_IN.match(text, *part)) :]
            commas = [at for at in commas if not (_NEGATION.match(text, part[0], at) or _ADJECTIVES.match(text, at))]
        for piece in _cut(text, *part, commas, 2, 2):
            yield from _even_parts(text, *piece)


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
        is_long_enough = passed - used >= before and len(word_starts) - passed >= after
        if is_long_enough and not _BARE_SUBJECT.fullmatch(text, starts[-1], place):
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
    return only(one, spans, spans[position].field, [position])


def only(one: TextInput, spans: Sequence[Span], field: int, kept: Collection[int]) -> TextInput:
    """The input with just these passages in one field. The other text of a pair stays, since the task needs both."""
    return _with_field(one, spans, field, dict.fromkeys(sorted(kept)))


def without(one: TextInput, spans: Sequence[Span], removed: Collection[int]) -> TextInput:
    return replaced(one, spans, dict.fromkeys(removed, ""))


def replaced(one: TextInput, spans: Sequence[Span], changes: Mapping[int, str]) -> TextInput:
    """The input with other texts in place of the passages at these positions in `spans`."""
    for field in {spans[position].field for position in changes}:
        own = {i: changes.get(i) for i, span in enumerate(spans) if span.field == field and changes.get(i) != ""}
        one = _with_field(one, spans, field, own)
    return one


def _with_field(one: TextInput, spans: Sequence[Span], field: int, passages: Mapping[int, str | None]) -> TextInput:
    """`passages` has the positions that the field keeps, in order, each with its new text or None for its own."""

    def exists(i: int) -> bool:
        return 0 <= i < len(spans) and spans[i].field == field

    text, pieces = one[field] or "", list[str]()
    for i, new in passages.items():
        piece = spans[i].of(one) if new is None else new
        if new is None and exists(i - 1) and passages.get(i - 1, "") is not None:
            piece = _opened(piece)
        if new is None and exists(i + 1) and passages.get(i + 1, "") is not None:
            piece = _closed(piece)
        pieces += [piece, text[spans[i].end : spans[i + 1].start] if exists(i + 1) else ""]
    return one._replace(**{one._fields[field]: "".join(pieces).strip()})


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
