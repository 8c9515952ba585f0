"""Detection of batch dependence, and reporting of out-of-memory errors."""

import pytest
import torch

from cavcore import InputError, Tcav
from integration.extraction.sequence_models import TOKENS, Masked, pad_rows


@pytest.mark.parametrize(
    "mix",
    [
        lambda hidden: hidden + torch.arange(len(hidden))[:, None],
        lambda hidden: hidden / len(hidden),
        lambda hidden: hidden - hidden.mean(0),
    ],
)
def test_batch_dependence_is_detected_among_unequal_lengths(mix):
    class Mixing(Masked):
        def forward(self, ids):
            return self.head(mix(self.embed(ids).mean(1)))

    with pytest.raises(InputError, match="others in its batch"):
        Tcav(Mixing(), "embed", pooling="mean").activations(list(map(torch.tensor, TOKENS[1:])))


def test_out_of_memory_error_names_the_batch_size():
    class Limited(Masked):
        def forward(self, ids):
            if len(ids) > 4:
                raise torch.OutOfMemoryError
            return self.head(self.embed(ids).mean(1))

    with pytest.raises(InputError, match=r"CUDA ran out of memory with run\.batch_size=64\."):
        Tcav(Limited(), "embed", batch_size=64).activations(pad_rows(TOKENS)["input_ids"])


def test_out_of_memory_error_does_not_fall_back_to_the_padded_batch():
    class Limited(Masked):
        def forward(self, ids, attention_mask):
            if len(ids) > 4 and attention_mask.all():
                raise torch.OutOfMemoryError
            return self.pool(self.encode(ids), attention_mask)

    inputs = tuple(pad_rows([[3, 4]] * 6, extra_length=2).values())
    with pytest.raises(InputError, match="CUDA ran out of memory"):
        Tcav(Limited(), "embed", batch_size=6, pooling="mean").activations(inputs)
