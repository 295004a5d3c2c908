"""Which rows are copies or near-copies of each other, or share a group. All three are kept as hashes."""

import hashlib
import html
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from knn_pipeline.scoring.vote import Ids, ranges
from knn_pipeline.types import TextInput

_LINE_BREAK_TAG = re.compile(r"</?(?:br|p|div)\s*/?>", re.IGNORECASE)
_DIGITS = re.compile(r"\d+")
# Latin, Greek and Cyrillic accents, Arabic's stretching stroke, and the selectors of an emoji's style. The marks of
# other scripts are vowels, which tell words apart.
_ORNAMENTS = frozenset([*range(0x300, 0x370), 0x640, *range(0xFE00, 0xFE10), *map(ord, "`^~")])


class _Letters(dict[int, int | None]):
    """A table for `str.translate` that drops spaces, punctuation, invisible characters and ornaments."""

    def __missing__(self, code: int) -> int | None:
        category = unicodedata.category(chr(code))
        self[code] = None if category[0] in "ZP" or category in ("Cc", "Cf") or code in _ORNAMENTS else code
        return self[code]


_LETTERS = _Letters()


def plain_form(text: str) -> str:
    """What near-copies have in common: the text less its spaces, case, punctuation, accents and Unicode form.

    Numbers and emoji count, and so does punctuation in a text that has nothing else.
    """
    folded = unicodedata.normalize("NFKD", _LINE_BREAK_TAG.sub(" ", html.unescape(text))).casefold()
    # A "|" after each run of digits keeps "1.5" and "15" apart once the punctuation is gone.
    return _DIGITS.sub(r"\g<0>|", folded).translate(_LETTERS) or "".join(folded.split())


def _hash(*parts: str) -> int:
    framed = "".join(f"{len(part)}:{part}" for part in (unicodedata.normalize("NFC", part) for part in parts))
    return int.from_bytes(hashlib.blake2b(framed.encode(), digest_size=8).digest(), "little", signed=True)


def text_hashes(inputs: Sequence[TextInput]) -> Ids:
    return np.array([_hash("text", text, pair or "") for text, pair in inputs], np.int64)


def form_hashes(inputs: Sequence[TextInput]) -> Ids:
    """Equal for inputs that are near-copies of each other."""
    return np.array([_hash("form", plain_form(text), plain_form(pair or "")) for text, pair in inputs], np.int64)


@dataclass(frozen=True, eq=False)
class RowIdentity:
    """A 64-bit hash of each row's text, of its group and of its plain form. A row without a group has its form's."""

    texts: Ids
    groups: Ids
    plain_forms: Ids

    @classmethod
    def of(cls, inputs: Sequence[TextInput], groups: Sequence[str | None] | None = None) -> "RowIdentity":
        plain_forms = form_hashes(inputs)
        named = [None] * len(plain_forms) if groups is None else groups
        hashed = [
            _hash("group", group.strip()) if group else form for form, group in zip(plain_forms, named, strict=True)
        ]
        return cls(text_hashes(inputs), np.array(hashed, np.int64), plain_forms)

    @classmethod
    def joined(cls, parts: Sequence["RowIdentity"]) -> "RowIdentity":
        return cls(*map(np.concatenate, zip(*((one.texts, one.groups, one.plain_forms) for one in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, rows: Ids | slice) -> "RowIdentity":
        return RowIdentity(self.texts[rows], self.groups[rows], self.plain_forms[rows])

    @cached_property
    def _lookups(self) -> list[tuple[Ids, Ids]]:
        return [(hashes[order := np.argsort(hashes, kind="stable")], order) for hashes in self._hashes()]

    def _hashes(self) -> list[Ids]:
        return [self.plain_forms, self.groups, pair_hashes(self.plain_forms, self.groups)]

    def _runs(self, others: "RowIdentity") -> Iterator[tuple[Ids, Ids, Ids]]:
        """By form, by group and by both: the rows in sorted order, and where each of `others` finds how many."""
        for (hashes, order), wanted in zip(self._lookups, others._hashes(), strict=True):
            starts = np.searchsorted(hashes, wanted)
            yield order, starts, np.searchsorted(hashes, wanted, side="right") - starts

    def matches(self, others: "RowIdentity") -> tuple[Ids, Ids]:
        """Every pair (position in `others`, row here) of near-copies or of one group, each once."""
        (copiers, copies), (members, rows), _ = (
            (np.repeat(np.arange(len(others)), sizes), order[ranges(starts, sizes)])
            for order, starts, sizes in self._runs(others)
        )
        apart = self.groups[copies] != others.groups[copiers]
        positions, rows = np.concatenate([copiers[apart], members]), np.concatenate([copies[apart], rows])
        return positions[order := np.argsort(positions, kind="stable")], rows[order]

    def count_matches(self, others: "RowIdentity") -> Ids:
        """For each of `others`, how many rows here are its near-copies or of its group."""
        by_form, by_group, by_both = (sizes for _, _, sizes in self._runs(others))
        return by_form + by_group - by_both

    @cached_property
    def units(self) -> Ids:
        """A number per row, shared by all rows that a chain of near-copies and equal groups links."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        hashes, nodes = np.unique(np.concatenate([self.plain_forms, self.groups]), return_inverse=True)
        plain_forms, groups = np.split(nodes, 2)
        links = coo_array((np.ones(len(self), bool), (plain_forms, groups)), shape=(len(hashes), len(hashes)))
        return np.asarray(connected_components(links, directed=False)[1][plain_forms], np.int64)

    @cached_property
    def unit_hashes(self) -> Ids:
        """Like `units`, but each unit's number comes from its own rows, and not from its place among the others."""
        lowest = np.full(len(self), np.iinfo(np.int64).max)
        np.minimum.at(lowest, self.units, self.plain_forms)
        return lowest[self.units]


def scrambled(hashes: Ids, seed: int = 0) -> Ids:
    """Other 64-bit numbers, in an order that looks random for each seed (the mixing function of SplitMix64)."""
    mixed = hashes.astype(np.uint64) + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed.astype(np.int64)


def pair_hashes(first: Ids, second: Ids) -> Ids:
    return scrambled(first) ^ second
