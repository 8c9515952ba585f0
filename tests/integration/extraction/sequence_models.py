"""Small sequence models, wrappers, and reference results for single unpadded examples."""

from functools import cache

import torch
import transformers
from torch import nn

from cavcore import run_study

VOCABULARY_SIZE, WIDTH, CLASS_INDEX = 12, 4, 1
TOKENS = [[3, 4, 5], [6], [7, 8, 9, 10], [5, 4], [9, 9, 3], [4, 11]]
OTHER_TOKENS = [[2, *row] for row in TOKENS]


class Recurrent(nn.Module):
    """Ignores its mask, so padding on either side changes its output."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY_SIZE, WIDTH), nn.Linear(WIDTH, 3)
        self.rnn = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, input_ids, attention_mask):
        return self.head(self.rnn(self.embed(input_ids))[0][:, -1])


class Variadic(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


class Adapter(Variadic):
    """Like PEFT, it names some arguments and calls `forward` directly."""

    def forward(self, input_ids, **kwargs):
        return self.inner.forward(input_ids, **kwargs)


class Renaming(Variadic):
    def forward(self, tokens, keep):
        output = self.inner(input_ids=tokens, attention_mask=keep)
        return getattr(output, "logits", output)


# Each wrapper with the prefix that it adds to layer names.
WRAPPERS = {
    "bare": (lambda model: model, ""),
    "parallel": (nn.DataParallel, "module."),
    "compiled": (lambda model: torch.compile(model, backend="eager"), "_orig_mod."),
    "nested": (lambda model: Variadic(nn.DataParallel(model)), "inner.module."),
    "adapter": (Adapter, "inner."),
    "renaming": (Renaming, "inner."),
}
LAYERS = {"gpt": "transformer.h.0", "bert": "bert.encoder.layer.0", "recurrent": "embed"}


@cache
def build_model(name):
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY_SIZE, "initializer_range": 0.5, "pad_token_id": 0}
    sizes |= {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 1}
    if name == "gpt":
        config = transformers.GPT2Config(bos_token_id=1, eos_token_id=1, **sizes)
        return transformers.GPT2LMHeadModel(config).eval()
    if name == "bert":
        labels = dict(enumerate(["bad", "good", "mixed"]))
        config = transformers.BertConfig(intermediate_size=8, id2label=labels, **sizes)
        return transformers.BertForSequenceClassification(config).eval()
    return Recurrent()


def pad_rows(rows, left_fraction=0.0, extra_length=0):
    """Return token ids and a mask, with `left_fraction` of each row's padding on the left."""
    length = max(map(len, rows)) + extra_length
    ids = torch.zeros(len(rows), length, dtype=torch.long)
    for index, row in enumerate(rows):
        start = round(left_fraction * (length - len(row)))
        ids[index, start : start + len(row)] = torch.tensor(row)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def run_single_example(model, layer, inputs, shift=0.0):
    """Return the class's logit and the layer's output, with `shift` added at every position."""
    outputs = []

    def add_shift(_module, _inputs, output):
        outputs.append((output[0] if isinstance(output, tuple) else output) + shift)
        return (outputs[0], *output[1:]) if isinstance(output, tuple) else outputs[0]

    with model.get_submodule(layer).register_forward_hook(add_shift):
        output = model(**inputs)
    logits = getattr(output, "logits", output)[0]
    return (logits[-1] if logits.ndim == 2 else logits)[CLASS_INDEX], outputs[0][0]


def compute_rows(model, layer, examples):
    """Return the logit, the activations and the gradients of each unpadded example."""
    results = []
    for inputs in examples:
        logit, hidden = run_single_example(model, layer, inputs)
        gradient = torch.autograd.grad(logit, hidden._base)[0][0]
        results.append((logit.item(), hidden.detach().numpy(), gradient.numpy()))
    return zip(*results, strict=True)


def split_rows(rows):
    return [pad_rows([row]) for row in rows]


def run_paired_study(model, layer, concept, negatives, **options):
    options.setdefault("classes", {"k": {"index": CLASS_INDEX}})
    concepts = {"c": {"examples": concept, "negatives": negatives, "paired": True}}
    return run_study(
        model=model, layers=[layer], random=negatives, concepts=concepts, target="logit", **options
    )


class Masked(nn.Module):
    """Averages its real tokens, with learned positions. Subclasses define `forward`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(VOCABULARY_SIZE, WIDTH), nn.Linear(WIDTH, 3)
        self.positions = nn.Parameter(torch.randn(WIDTH, WIDTH))

    def pool(self, hidden, mask):
        return self.head((hidden.tanh() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    def encode(self, ids):
        return self.embed(ids) + self.positions[: ids.shape[1]]
