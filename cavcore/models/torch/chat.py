"""Applying a tokenizer's chat template once, and locating the messages in the result."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from itertools import cycle
from typing import Any, NamedTuple

# Templates that print today's date get this one, so that results do not depend on the day.
TEMPLATE_DATE = datetime(2024, 7, 26)
_PLACEHOLDERS = ("FIRSTMESSAGE", "SECONDMESSAGE", "THIRDMESSAGE")
_THINKING_START, _THINKING_END = "<think>", "\n</think>\n\n"

Span = tuple[int, int]  # the start and the end of a substring


class Prompt(NamedTuple):
    """The text that a language model reads, and the character spans of the user's texts in it."""

    text: str
    spans: list[Span]


def count_common_prefix(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the longest common prefix of two sequences."""
    differences = (k for k, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _freeze_date(source: str) -> str:
    """Prepend a Jinja macro to the template `source` that makes `strftime_now` a constant."""
    if "strftime_now" not in source:
        return source
    directives = sorted(set(re.findall(r"%-?[aAbBdeFHIjmMpSyY]", source)))
    filters = "".join(f" | replace('{d}', '{TEMPLATE_DATE.strftime(d)}')" for d in directives)
    return "{% macro strftime_now(form) %}{{ form" + filters + " }}{% endmacro %}" + source


class ChatTemplate:
    """A tokenizer's chat template, whose markers are found by rendering placeholder messages.

    `start_token` is the text that the tokenizer itself prepends, or "".
    """

    def __init__(self, tokenizer: Any, start_token: str) -> None:
        self._tokenizer, self._source = tokenizer, _freeze_date(tokenizer.get_chat_template())
        question = _PLACEHOLDERS[0]
        self._prefix, _, self._suffix = self._render_question(question).partition(question)
        bos_token = getattr(tokenizer, "bos_token", None) or ""
        self._bos_token = bos_token if self._prefix.lstrip().startswith(bos_token) else ""
        header, separator, footer = self._find_markers(start_token)
        self._has_markers = bool(header and separator)
        end = rf"{re.escape(footer)}|\Z" if footer else r"\Z"
        self._turn_pattern = re.compile(
            rf"{re.escape(header)}\s*(.*?)\s*{re.escape(separator)}\s*(.*?)\s*(?:{end})", re.DOTALL
        )
        tokens = {*tokenizer.all_special_tokens, *getattr(tokenizer, "added_tokens_encoder", ())}
        self._opening_tokens = tuple(
            token
            for token in tokens
            if token.strip() and token in self._prefix and (token != bos_token or token in header)
        )

    def _find_markers(self, start_token: str) -> tuple[str, str, str]:
        """Return the text before a question, between it and its answer, and after the answer."""
        question, answer, _ = _PLACEHOLDERS
        header, separator, footer = self._prefix, self._suffix, ""
        # A second question has no system prompt before it, so it shows the header alone.
        with suppress(Exception):  # a template may reject several turns
            footer = self._render_messages([question, answer]).partition(answer)[2]
            chat = self._render_messages(_PLACEHOLDERS)
            _, separator, between_turns, _ = re.split("|".join(_PLACEHOLDERS), chat)
            footer = footer[: count_common_prefix(footer, between_turns)]
            header = between_turns.removeprefix(footer)
        header = header.strip().removeprefix(start_token)
        separator = separator[: count_common_prefix(separator, self._suffix)]
        return header.strip(), separator.strip(), footer.strip()

    def _render_messages(self, messages: Sequence[str], **options: bool) -> str:
        roles = cycle(("user", "assistant"))
        turns = [{"role": next(roles), "content": content} for content in messages]
        return self._tokenizer.apply_chat_template(
            turns, chat_template=self._source, tokenize=False, enable_thinking=False, **options
        )

    def _render_question(self, question: str) -> str:
        text = self._render_messages([question], add_generation_prompt=True)
        # Some templates open a thinking block whatever `enable_thinking` is.
        opens_block = text.rstrip().endswith(_THINKING_START)
        return text + _THINKING_END if opens_block else text

    def is_applied_to(self, text: str) -> bool:
        """Return whether `text` starts with a token of the template, or contains a user turn."""
        without_bos = text.lstrip().removeprefix(self._bos_token).lstrip()
        if any(start.startswith(self._opening_tokens) for start in (text.lstrip(), without_bos)):
            return True
        return self._has_markers and self._turn_pattern.search(text) is not None

    def locate_messages(self, text: str) -> list[Span]:
        """Return the spans of the user's and the assistant's messages in a formatted chat."""
        turns = self._turn_pattern.finditer(text) if self._has_markers else ()
        return [turn.span(group) for turn in turns for group in (1, 2)]

    def get_missing_start(self, text: str) -> str:
        """Return the template's start token if the formatted chat `text` lacks it."""
        return "" if text.lstrip().startswith(self._bos_token) else self._bos_token

    def format_prompt(self, question: str, answer: str | None = None) -> Prompt:
        """Return `question` as the user's message, followed by the start of the `answer`."""
        question = question.removeprefix(self._bos_token)
        text = self._render_question(question)
        question_span = len(self._prefix), len(text) - len(self._suffix)
        if answer is None:
            return Prompt(text, [question_span])
        # The answer is appended as given, since a template may trim its whitespace.
        placeholder = _PLACEHOLDERS[1]
        answer_prefix = self._render_messages([question, placeholder]).rpartition(placeholder)[0]
        # Only the generation prompt may have the empty thinking block that precedes an answer.
        if len(text.rstrip()) <= len(answer_prefix.rstrip()):
            text = answer_prefix
        elif not text[-1:].isspace():
            text += answer_prefix[len(answer_prefix.rstrip()) :]
        return Prompt(text + answer, [question_span, (len(text), len(text + answer))])
