"""`steer` and `erase` apply to every forward pass, or raise an error."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import cavcore
from cavcore import InputError
from in_memory_studies import draw_normal, run_paired_study

POOL = draw_normal(40, 5, 4)
INPUTS, MASK = POOL[:2], torch.tensor([[1, 1, 1, 0, 0], [1, 1, 1, 1, 0]])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Sequential(nn.Linear(4, 6), nn.Tanh()), nn.Linear(6, 2)
        self.run_body = lambda body, x: body(x)

    def forward(self, x, attention_mask=None):
        return self.head(self.run_body(self.body, x)).sum(1)


@pytest.fixture(scope="module")
def results():
    return run_paired_study(Net(), "body.0", "last", POOL + 1, POOL)


def compute_steered(net, strength=1.0, mask=MASK):
    """Return the output with the linear layer's shift added at each last real position."""
    linear = net.body[0]
    is_last = nn.functional.one_hot(mask.sum(1) - 1, 5)[..., None]
    hidden = linear(INPUTS) + strength * is_last * linear.weight.detach().sum(1)
    return net.head(hidden.tanh()).sum(1)


def compile_child(net):
    net.body = torch.compile(net.body, backend="eager")
    return net


@pytest.mark.parametrize("passes_wrapper", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: torch.compile(net, backend="eager"),
        lambda net: net.compile(backend="eager") or net,
        compile_child,
        nn.DataParallel,
    ],
)
def test_wrapped_model_is_edited_only_inside_the_block(results, wrap, passes_wrapper):
    torch.compiler.reset()
    net = Net()
    wrapper = wrap(net)
    before = wrapper(INPUTS, MASK)
    with results.steer(wrapper if passes_wrapper else net, "c", "body.0"):
        assert_close(wrapper(INPUTS, MASK), compute_steered(Net()))
    assert_close(wrapper(INPUTS, MASK), before)


def test_direct_forward_threads_and_replicas_are_edited(results):
    net, expected = Net(), compute_steered(Net())
    with results.steer(net, "c", "body.0"), ThreadPoolExecutor(2) as threads:
        assert_close(net.forward(INPUTS, MASK), expected)
        assert_close(threads.submit(net, INPUTS, MASK).result(), expected)
        replica = net._replicate_for_data_parallel()  # as DataParallel does for each GPU
        replica.head = nn.Identity()
        assert replica(INPUTS, MASK).shape == (2, 6)
        with pytest.raises(InputError, match="Another thread"):
            threads.submit(results.steer(net, "c", "body.0").__enter__).result()


def test_nested_blocks_add_up_and_exit_in_any_order(results):
    net, expected = Net(), [compute_steered(Net(), strength) for strength in (3, 2, 0)]
    first, second = (results.steer(net, "c", "body.0", strength) for strength in (1, 2))
    first.__enter__(), second.__enter__()
    assert_close(net(INPUTS, MASK), expected[0])
    first.__exit__(None, None, None)
    assert_close(net(INPUTS, MASK), expected[1])
    second.__exit__(None, None, None)
    assert_close(net(INPUTS, MASK), expected[2])
    assert torch.backends.mha.get_fastpath_enabled()


def test_pass_that_skips_the_layer_raises(results):
    net = Net()
    with results.steer(net, "c", "body.0"):
        net(INPUTS)
        net.run_body = lambda body, x: nn.functional.linear(x, body[0].weight)
        with pytest.raises(InputError, match="had no effect"):
            net(INPUTS)


def test_scripted_and_exported_models_are_refused(results):
    class Scripted(torch.jit.ScriptModule):
        def __init__(self):
            super().__init__()
            self.body = Net().body

    exported = torch.export.export(Net(), (INPUTS,)).module()
    for model, message in ((Scripted(), "TorchScript"), (exported, "had no effect")):
        with pytest.raises(InputError, match=message), results.steer(model, "c", "body.0"):
            model(INPUTS)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing_recomputes_the_edit(results, use_reentrant):
    net, reference, masks = Net(), Net(), (MASK, MASK.flip(0))
    net.run_body = lambda body, x: checkpoint(body, x, use_reentrant=use_reentrant)
    inputs = INPUTS.clone().requires_grad_()
    with results.steer(net, "c", "body.0"):
        net(inputs, masks[0]).sum().backward()
        late_loss = net(inputs, masks[1]).sum()
    compute_steered(reference).sum().backward()
    assert_close(net.body[0].weight.grad, reference.body[0].weight.grad)
    with pytest.raises(InputError, match=r"backward\(\) inside"):
        late_loss.backward()


def test_saving_is_refused_only_inside_the_block(results):
    net = Net()
    del net.run_body
    with results.steer(net, "c", "body.0"):
        duplicate = copy.deepcopy(net)
        for save in (
            net.state_dict,
            duplicate.state_dict,
            nn.DataParallel(net).state_dict,
            lambda: torch.save(net, io.BytesIO()),
        ):
            with pytest.raises(InputError, match="saved weights would lack the edit"):
                save()
    for model in (net, duplicate):
        assert_close(model.state_dict(), Net().state_dict())
        torch.save(model, io.BytesIO())


def test_study_inside_the_block_uses_the_edited_model(results):
    net = Net()
    with results.steer(net, "c", "body.0", 2.0):
        expected = (net(POOL + 1) - net(POOL)).diff().mean().item()
        inner = run_paired_study(net, "head", "mean", POOL + 1, POOL)
        assert_close(
            torch.from_numpy(cavcore.Tcav(net, "head").activations(POOL)).sum(1), net(POOL)
        )
    assert inner.tables["findings"].gap.item() == pytest.approx(expected, abs=1e-5)
    with pytest.raises(InputError, match="changed since the study ran"):
        inner.tables["strongest_examples"]
