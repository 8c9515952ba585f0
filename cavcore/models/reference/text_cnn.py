"""The reference classifier for texts: word embeddings, parallel convolutions and max pooling."""

import re
import unicodedata
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from cavcore.config.inputs import Model
from cavcore.datasets.tables.columns import Table
from cavcore.extraction.network import LoadedModel
from cavcore.utils.errors import InputError

EPOCH_COUNT = 3
BATCH_SIZE = 64
WEIGHT_DECAY = 0.0
_PADDING_ID, _UNKNOWN_ID, _FIRST_WORD_ID = range(3)
_MAX_WORD_COUNT = 20_000
_DEFAULT_MAX_LENGTH = 400
_EMBEDDING_SIZE = 64
_FILTER_COUNT = 100
_KERNEL_SIZES = 3, 4, 5
_WORD_PATTERN = r"\w[\w\u0300-\u036f]*"  # with combining accents
# Group 1 is a word or a punctuation mark. HTML line breaks match without it.
_TOKEN_PATTERN = re.compile(rf"<br ?/?>|({_WORD_PATTERN}(?:'{_WORD_PATTERN})?|[^\w\s])")


class TextCnn(nn.Module):
    """A convolutional text classifier with one convolution for each kernel size."""

    def __init__(self, vocabulary_size: int, class_count: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, _EMBEDDING_SIZE, padding_idx=_PADDING_ID)
        self.embedding.weight.data *= 0.1
        self.convs = nn.ModuleList(
            nn.Conv1d(_EMBEDDING_SIZE, _FILTER_COUNT, size) for size in _KERNEL_SIZES
        )
        self.dropout = nn.Dropout(0.5)
        self.output = nn.Linear(len(_KERNEL_SIZES) * _FILTER_COUNT, class_count)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the logits (examples, classes) for token ids of shape (examples, tokens)."""
        embedded = self.embedding(tokens).transpose(1, 2)
        features = [conv(embedded).max(dim=2).values.relu() for conv in self.convs]
        return self.output(self.dropout(torch.cat(features, dim=1)))


def _find_word_spans(text: str) -> list[tuple[int, int]]:
    return [match.span(1) for match in _TOKEN_PATTERN.finditer(text) if match[1]]


def _split_words(text: str) -> list[str]:
    words = (text[start:end] for start, end in _find_word_spans(text))
    return [unicodedata.normalize("NFC", word).casefold() for word in words]


def _get_texts(table: Table, spec: Model) -> list[str]:
    column = spec.table and (spec.table.column or (spec.table.pattern and "text"))
    if not column or not isinstance(column, str):
        raise InputError("model.table: text_cnn needs `column`, the name of one column of texts.")
    return list(table.get_texts(column))


def fit_encoding(table: Table, spec: Model) -> dict[str, Any]:
    """Return the most frequent `words`, and as `longest` the maximum number of words in a text."""
    counts = Counter(word for text in _get_texts(table, spec) for word in _split_words(text))
    words = [word for word, _ in counts.most_common(_MAX_WORD_COUNT)]
    return {"words": words, "longest": spec.max_length or _DEFAULT_MAX_LENGTH}


def build_model(encoding: dict[str, Any], class_count: int) -> LoadedModel:
    """Return the untrained model. Its encoder pads a text to the largest kernel size."""
    word_ids = {word: index for index, word in enumerate(encoding["words"], _FIRST_WORD_ID)}
    max_length = encoding["longest"]

    def encode_text(text: str) -> Tensor:
        ids = [word_ids.get(word, _UNKNOWN_ID) for word in _split_words(text)[:max_length]]
        return torch.tensor(ids + [_PADDING_ID] * (max(_KERNEL_SIZES) - len(ids)))

    return LoadedModel(
        TextCnn(_FIRST_WORD_ID + len(word_ids), class_count),
        {"texts": lambda texts: list(map(encode_text, texts))},
        count_truncated=lambda texts: sum(len(_split_words(text)) > max_length for text in texts),
        get_token_spans=lambda text: _find_word_spans(text)[:max_length],
    )


def encode_table(loaded: LoadedModel, table: Table, spec: Model) -> Tensor:
    """Return the training inputs, as padded token ids of shape (rows, tokens)."""
    sequences = loaded.encoders["texts"](_get_texts(table, spec))
    return nn.utils.rnn.pad_sequence(sequences, batch_first=True)
