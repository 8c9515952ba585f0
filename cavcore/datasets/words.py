"""Pairing the texts that hold given words with copies in which those are deleted or replaced."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

import numpy as np
import regex  # `re` knows no scripts, and ends a word at a combining mark

from cavcore.datasets.design import Design
from cavcore.datasets.example_set import (
    TEXT_PAIR_SEPARATOR,
    Examples,
    Pairs,
    TextOrPair,
    make_object_array,
    shuffle_indices,
)
from cavcore.utils.errors import InputError, format_values

_MIN_PAIR_COUNT = 2
_UNSPACED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
_UNSPACED_CHARACTERS = "".join(rf"\p{{{script}}}" for script in _UNSPACED_SCRIPTS) + "ー"
_WORD_CHARACTER = rf"[\w--[{_UNSPACED_CHARACTERS}]]"
_BOUNDARY = rf"(?:(?<!{_WORD_CHARACTER})|(?!{_WORD_CHARACTER}))"
_APOSTROPHE = "['’]"
_WORD_END = rf"{_BOUNDARY}(?!\p{{M}})(?!(?<=n){_APOSTROPHE}t\b)"  # "can" is no word of "can't"
_SEPARATOR = TEXT_PAIR_SEPARATOR.strip()
_WORD = regex.compile(
    rf"(?V1){_WORD_CHARACTER}+(?:{_APOSTROPHE}{_WORD_CHARACTER}+)*|[^\s{_SEPARATOR}]"
)
# These two match at the position of a deleted word.
_AFTER_OPENING = regex.compile(
    rf"""(?<=(?:^|\n|{_SEPARATOR})\h*|[\p{{Ps}}\p{{Pi}}¿¡]|(?:^|\s)["'])"""
)
_BEFORE_CLOSING = regex.compile(r"""\s|\Z|[\p{Pe}\p{Pf}\p{Term}…]|["'](?!\w)""")
_LEADING_SPACES, _TRAILING_SPACES = regex.compile(r"\h*"), regex.compile(r"(?r)\h*")


def _make_phrase_pattern(phrase: str) -> str:
    """Match `phrase` with any whitespace, either apostrophe, and composed or decomposed accents."""
    forms = dict.fromkeys([phrase, *(unicodedata.normalize(f, phrase) for f in ("NFC", "NFD"))])
    patterns = (r"\s+".join(map(regex.escape, form.split())) for form in forms)
    return regex.sub(_APOSTROPHE, _APOSTROPHE, "|".join(patterns))


def _capitalize(text: str) -> str:
    return text[:1].title() + text[1:]


def _copy_case(found: str, word: str, replacement: str) -> str:
    """Change the case of `replacement` in the way that `found` differs from the listed `word`."""
    if found.split() == word.split():
        return replacement
    if found.isupper() and sum(map(str.isupper, found)) > 1:
        return replacement.upper()
    if found.istitle() and len(found.split()) > 1:
        return " ".join(map(_capitalize, replacement.split(" ")))
    if found[0].isupper():
        return _capitalize(replacement)
    return replacement if word.islower() else replacement.lower()


def find_words(text: str) -> list[tuple[int, int]]:
    """Return the span of each word and symbol. Without spaces, each character counts as a word."""
    return [match.span() for match in _WORD.finditer(text)]


def replace_spans(text: str, edits: Iterable[tuple[tuple[int, int], str]]) -> str:
    """Apply ascending (span, replacement) `edits`. A deleted span takes one side's spaces along."""
    edited, position = "", 0
    for (start, stop), replacement in edits:
        edited, position = edited + text[position:start], stop
        if replacement:
            edited += replacement
        elif _AFTER_OPENING.match(edited, len(edited)):
            position = _LEADING_SPACES.match(text, position).end()
        elif _BEFORE_CLOSING.match(text, position):
            edited = edited[: _TRAILING_SPACES.match(edited).start()]
    return edited + text[position:]


class WordEditor:
    """Replaces all whole words and phrases of `replacements` at once. The value "" deletes."""

    def __init__(self, replacements: Mapping[str, str]) -> None:
        self._entries = sorted(replacements.items(), key=lambda entry: -len(entry[0]))
        groups = "|".join(f"({_make_phrase_pattern(word)})" for word, _ in self._entries)
        flags = regex.V1 | regex.IGNORECASE
        self._pattern = regex.compile(f"{_BOUNDARY}(?:{groups}){_WORD_END}", flags)

    def edit_text(self, text: str) -> str:
        """Return `text` with its words replaced."""
        edits = []
        for match in self._pattern.finditer(text):
            word, replacement = self._entries[match.lastindex - 1]
            edits.append((match.span(), replacement and _copy_case(match[0], word, replacement)))
        return replace_spans(text, edits)

    def edit_example(self, example: TextOrPair) -> TextOrPair:
        """Apply `edit_text` to a text, or to both texts of a pair."""
        if isinstance(example, str):
            return self.edit_text(example)
        return self.edit_text(example[0]), self.edit_text(example[1])


def _has_blank_text(example: TextOrPair) -> bool:
    return not all(map(str.strip, [example] if isinstance(example, str) else example))


def make_word_pairs(
    examples: Examples, replacements: Mapping[str, str], limit: int | str | None, data_seed: int
) -> Pairs:
    """Pair up to `limit` texts that hold a key of `replacements` with their edited copies.

    A text that the edit leaves blank is skipped. Raises InputError if there are too few pairs.
    """
    if examples.kind != "texts":
        hint = " Set `column` to the column that holds them." if examples.kind == "rows" else ""
        raise InputError(f"this key needs texts, but the set holds {examples.kind}.{hint}")
    editor, texts, blank_count = WordEditor(replacements), examples.load_items(), 0

    def iterate_edits() -> Iterator[tuple[int, TextOrPair]]:
        nonlocal blank_count
        for index in shuffle_indices(len(texts), data_seed, "concept").tolist():
            if (edited := editor.edit_example(texts[index])) == texts[index]:
                continue
            if _has_blank_text(edited):
                blank_count += 1
            else:
                yield index, edited

    max_count = max(limit, _MIN_PAIR_COUNT) if isinstance(limit, int) else None
    edits = dict(sorted(islice(iterate_edits(), max_count)))
    if len(edits) < _MIN_PAIR_COUNT:
        blanks = f", and {blank_count} of them hold nothing else" if blank_count else ""
        raise InputError(
            f"{len(edits) + blank_count} of {len(texts)} texts hold {format_values(replacements)} "
            f"as a whole word{blanks}. At least {_MIN_PAIR_COUNT} pairs are needed."
        )
    originals = examples[list(edits)]
    items = np.array(examples.items)
    items[originals.indices] = make_object_array(edits.values())
    return replace(originals, design=Design(evidence="paired")), replace(originals, items=items)
