"""Converting texts, or pairs of texts, to a model's inputs with a Hugging Face tokenizer."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from cavcore.config.inputs import Model
from cavcore.datasets.example_set import TEXT_PAIR_SEPARATOR, TextOrPair
from cavcore.datasets.model_inputs import get_forward_signature
from cavcore.extraction.masks import DEFAULT_MASK_NAME
from cavcore.extraction.network import Encoder, LoadedModel, Vocabulary
from cavcore.models.torch.chat import ChatTemplate, Prompt, Span, count_common_prefix
from cavcore.models.torch.transformers_config import (
    is_causal_lm,
    is_masked_lm,
    is_transformers_model,
    resolve_max_length,
)
from cavcore.utils.errors import InputError, format_values

_MAX_QUOTED_LENGTH = 60  # characters of a text in an error message
_PROBE_TEXT = "."  # its prompt represents the chat template in the model's description


def _list_segments(text: TextOrPair) -> Sequence[str]:
    """Return the one segment of a text, or the two of a pair."""
    return [text] if isinstance(text, str) else text


def _join_segments(segments: Sequence[str]) -> Prompt:
    """Join a pair of texts by a space, unless one has whitespace at the junction already."""
    if len(segments) == 1:
        return Prompt(segments[0], [(0, len(segments[0]))])
    first, second = segments
    separator = " " if first[-1:].strip() and second[:1].strip() else ""
    text = first + separator + second
    return Prompt(text, [(0, len(first)), (len(text) - len(second), len(text))])


def _to_display_span(span: Span, segments: Sequence[str], index: int, offset: int = 0) -> Span:
    """Clip `span` to `segments[index]`, which starts at `offset`, and locate it in the pair.

    A pair is displayed as its segments joined by `TEXT_PAIR_SEPARATOR`.
    """
    display_offset = len(segments[0]) + len(TEXT_PAIR_SEPARATOR) if index else 0
    start, end = (min(max(0, bound - offset), len(segments[index])) for bound in span)
    return display_offset + start, display_offset + end


class _TextEncoder(ABC):
    """Encodes texts to at most `max_length` tokens each, without padding."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._tokenizer, self._max_length = tokenizer, max_length
        self._lock = threading.Lock()  # truncation is a setting of the shared tokenizer
        # The special tokens that the tokenizer adds before and after a text.
        tokens = tokenizer("a", return_special_tokens_mask=True)
        is_special, ids = tokens["special_tokens_mask"], tokens["input_ids"]
        self._start_ids = ids[: is_special.index(0)]
        self._end_ids = ids[len(ids) - is_special[::-1].index(0) :]

    @abstractmethod
    def encode_texts(self, texts: Sequence[TextOrPair]) -> list[dict[str, Tensor]]:
        """Return the model's keyword arguments for each text, as tensors of shape (tokens,)."""

    @abstractmethod
    def count_truncated(self, texts: Sequence[TextOrPair]) -> int:
        """Return the number of texts that exceed the maximum length."""

    @abstractmethod
    def get_token_spans(self, text: TextOrPair) -> list[Span]:
        """Return each token's character span in the displayed text; empty if it was added."""

    def build_prompt(self, text: TextOrPair) -> Prompt:
        """Return `text` as one string."""
        return _join_segments(_list_segments(text))

    def get_token_index(self, token: str) -> int:
        """Return the vocabulary index of `token`, or raise an InputError if it has not just one."""

        def tokenize(text: str) -> list[int]:
            return self._tokenizer(text, add_special_tokens=False)["input_ids"]

        # Some tokenizers put a space before a text's first word, so the token follows a newline.
        newline_ids, ids = tokenize("\n"), tokenize(f"\n{token}")
        ids = ids[-1:] if ids and ids[:-1] == newline_ids else tokenize(token)
        if len(ids) != 1:
            tokens = format_values(map(self.get_token_text, ids))
            raise InputError(
                f"{token!r} is not one of the model's tokens, but {tokens}. Give a single token. "
                "The token of a word usually starts with a space."
            )
        if ids[0] == self._tokenizer.unk_token_id and token != self._tokenizer.unk_token:
            raise InputError(f"{token!r} is not in the model's vocabulary.")
        return ids[0]

    def get_token_text(self, index: int) -> str:
        """Return the text of the token with the vocabulary index `index`."""
        return self._tokenizer.decode([index])


class _SequenceEncoder(_TextEncoder):
    """For classifiers and masked language models. The tokenizer joins pairs and truncates."""

    def _tokenize(self, texts: Sequence[TextOrPair], max_length: int, **options: bool) -> Any:
        columns = map(list, zip(*map(_list_segments, texts), strict=True))
        with self._lock:
            return self._tokenizer(*columns, truncation=True, max_length=max_length, **options)

    def _select_unrepeated_tokens(self, ids: list[int]) -> slice:
        """Leave out the start and end tokens that the tokenizer added to a text that had them."""
        start_count, end_count = len(self._start_ids), len(self._end_ids)
        start = start_count if ids[start_count : 2 * start_count] == self._start_ids else 0
        repeats_end = ids[-2 * end_count : -end_count] == self._end_ids
        return slice(start, len(ids) - (end_count if repeats_end else 0))

    def _check_no_separator(self, text: TextOrPair) -> None:
        separator = self._tokenizer.sep_token
        if isinstance(text, str) and separator in text.rstrip().removesuffix(separator):
            raise InputError(
                f"The text {text[:_MAX_QUOTED_LENGTH]!r} contains {separator}, but its "
                "token_type_ids would not mark a second segment. Give two columns, as in "
                "`column: [query, passage]`."
            )

    def encode_texts(self, texts: Sequence[TextOrPair]) -> list[dict[str, Tensor]]:
        tokens = self._tokenize(texts, self._max_length)
        if self._tokenizer.sep_token and "token_type_ids" in tokens:
            for text in texts:
                self._check_no_separator(text)
        selections = map(self._select_unrepeated_tokens, tokens["input_ids"])
        return [
            {key: torch.tensor(tokens[key][index][selection]) for key in tokens}
            for index, selection in enumerate(selections)
        ]

    def count_truncated(self, texts: Sequence[TextOrPair]) -> int:
        rows = self._tokenize(texts, self._max_length + 1)["input_ids"]
        return sum(len(ids) > self._max_length for ids in rows)

    def get_token_spans(self, text: TextOrPair) -> list[Span]:
        tokens = self._tokenize([text], self._max_length, return_offsets_mapping=True)
        spans = [
            _to_display_span(span, _list_segments(text), index or 0)
            for span, index in zip(tokens["offset_mapping"][0], tokens.sequence_ids(), strict=True)
        ]
        return spans[self._select_unrepeated_tokens(tokens["input_ids"][0])]


class _PromptEncoder(_TextEncoder):
    """For causal language models. It adds no end token, and truncates the start of a message."""

    def __init__(self, tokenizer: Any, max_length: int, use_chat: bool) -> None:
        super().__init__(tokenizer, max_length)
        self._use_chat = use_chat
        self._template = None  # without `use_chat`, it protects the markers of formatted chats
        start_token = "".join(tokenizer.convert_ids_to_tokens(self._start_ids))
        if use_chat:
            self._template = ChatTemplate(tokenizer, start_token)
        elif getattr(tokenizer, "chat_template", None):
            with suppress(Exception):  # `chat: false` must work with a faulty template
                self._template = ChatTemplate(tokenizer, start_token)

    def build_prompt(self, text: TextOrPair) -> Prompt:
        """Return the model's input text. Of a pair, the second text is the start of the answer."""
        segments, template = _list_segments(text), self._template
        if template is None or not self._use_chat:
            return _join_segments(segments)
        if not template.is_applied_to(segments[0]):
            return template.format_prompt(*segments)
        prefix, prompt = template.get_missing_start(segments[0]), _join_segments(segments)
        spans = [(len(prefix) + start, len(prefix) + end) for start, end in prompt.spans]
        return Prompt(prefix + prompt.text, spans)

    def _tokenize(self, texts: Sequence[str], **options: bool) -> Any:
        with self._lock:
            return self._tokenizer(texts, add_special_tokens=False, verbose=False, **options)

    def _has_start_ids(self, ids: list[int]) -> bool:
        return ids[: len(self._start_ids)] == self._start_ids

    def _get_missing_start(self, ids: list[int]) -> list[int]:
        """Return the start tokens that `ids` lack. A chat template adds any that it needs."""
        return [] if self._use_chat or self._has_start_ids(ids) else self._start_ids

    def _select_tokens(self, text: TextOrPair, prompt: Prompt, ids: list[int]) -> list[int]:
        """Return the indices of the `ids` that fit. Only the oldest message tokens are dropped."""
        token_count = len(self._get_missing_start(ids)) + len(ids)
        excess_count = token_count - self._max_length
        if excess_count <= 0:
            return list(range(len(ids)))

        def count_tokens_before(offset: int) -> int:
            return count_common_prefix(self._tokenize([prompt.text[:offset]])["input_ids"][0], ids)

        spans, first_segment = prompt.spans, _list_segments(text)[0]
        if self._template and self._template.is_applied_to(first_segment):
            spans = self._template.locate_messages(prompt.text) or spans
        protected_count = len(self._start_ids) if self._has_start_ids(ids) else 0
        droppable: list[int] = []
        for start, end in spans:
            first_index = max(count_tokens_before(start), protected_count)
            droppable += range(first_index, count_tokens_before(end))
        if len(droppable) <= excess_count:
            raise InputError(
                f"The chat template takes {token_count - len(droppable)} tokens, which leaves none "
                f"of the maximum length {self._max_length} for the text "
                f"{first_segment[:_MAX_QUOTED_LENGTH]!r}. Set a larger model.max_length."
            )
        return sorted(set(range(len(ids))) - set(droppable[:excess_count]))

    def encode_texts(self, texts: Sequence[TextOrPair]) -> list[dict[str, Tensor]]:
        prompts = list(map(self.build_prompt, texts))
        rows = self._tokenize([prompt.text for prompt in prompts])["input_ids"]
        inputs = []
        for text, prompt, ids in zip(texts, prompts, rows, strict=True):
            selected_ids = [ids[k] for k in self._select_tokens(text, prompt, ids)]
            inputs.append({"input_ids": torch.tensor(self._get_missing_start(ids) + selected_ids)})
        return inputs

    def count_truncated(self, texts: Sequence[TextOrPair]) -> int:
        rows = self._tokenize([self.build_prompt(text).text for text in texts])["input_ids"]
        return sum(len(self._get_missing_start(ids) + ids) > self._max_length for ids in rows)

    def get_token_spans(self, text: TextOrPair) -> list[Span]:
        segments, prompt = _list_segments(text), self.build_prompt(text)
        offsets = []  # of each segment in the prompt, had the template not trimmed its whitespace
        for segment, (start, end) in zip(segments, prompt.spans, strict=True):
            is_trimmed = end - start < len(segment)
            offsets.append(start - (len(segment) - len(segment.lstrip())) if is_trimmed else start)
        tokens = self._tokenize([prompt.text], return_offsets_mapping=True)
        ids, token_spans = tokens["input_ids"][0], tokens["offset_mapping"][0]
        spans = [(0, 0)] * len(self._get_missing_start(ids))
        for k in self._select_tokens(text, prompt, ids):
            index = len(segments) - 1 if token_spans[k][1] > offsets[-1] else 0
            spans.append(_to_display_span(token_spans[k], segments, index, offsets[index]))
        return spans


def _add_attention_masks(encode: Encoder) -> Encoder:
    return lambda texts: [
        {**inputs, DEFAULT_MASK_NAME: torch.ones_like(inputs["input_ids"])}
        for inputs in encode(texts)
    ]


def attach_tokenizer(
    tokenizer: Any,
    module: nn.Module,
    spec: Model,
    inner: nn.Module | None = None,
    first_text: TextOrPair = "",
) -> LoadedModel:
    """Return `module` with an encoder of texts, which truncates them to its maximum length.

    `inner` is the Hugging Face model that `module` wraps, if any. A user-defined language model
    counts as a masked one if `first_text` has a mask token. Raises an InputError if the tokenizer
    has no vocabulary, or if `spec.chat` is set without a chat template.
    """
    if len(set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens)) < 2:
        raise InputError(
            f"The tokenizer of {tokenizer.name_or_path!r} has no vocabulary, so every word would "
            "be unknown. Save the model's tokenizer there with tokenizer.save_pretrained()."
        )
    inner = module if inner is None else inner
    is_custom_lm = spec.task == "next_token" and not is_causal_lm(inner)
    has_mask_token = bool(tokenizer.mask_token) and tokenizer.mask_token in "".join(first_text)
    is_masked = is_masked_lm(inner) or (is_custom_lm and has_mask_token)
    is_causal = (is_custom_lm or is_causal_lm(inner)) and not is_masked
    has_template = is_causal and bool(getattr(tokenizer, "chat_template", None))
    if spec.chat and not has_template:
        raise InputError(
            "model.chat is true, but this is no causal language model with a chat template. "
            "Remove model.chat."
        )
    max_length = resolve_max_length(tokenizer, inner, spec.max_length)
    encoder: _TextEncoder
    if is_causal:
        encoder = _PromptEncoder(tokenizer, max_length, has_template and spec.chat is not False)
    else:
        encoder = _SequenceEncoder(tokenizer, max_length)
    encode: Encoder = encoder.encode_texts
    # A prompt has no padding and so needs no mask, but a user-defined `forward` may require one.
    is_user_defined = not is_transformers_model(module)
    if is_user_defined and DEFAULT_MASK_NAME in get_forward_signature(module).parameters:
        encode = _add_attention_masks(encode)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    definition = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
    probe_prompt = encoder.build_prompt(_PROBE_TEXT).text
    return LoadedModel(
        module,
        {"texts": encode},
        description=str([definition, max_length, tokenizer.truncation_side, probe_prompt]),
        count_truncated=encoder.count_truncated,
        get_token_spans=encoder.get_token_spans if backend else None,
        vocabulary=Vocabulary(encoder.get_token_index, encoder.get_token_text),
        is_masked_lm=is_masked,
        mask_token_id=tokenizer.mask_token_id,
    )
