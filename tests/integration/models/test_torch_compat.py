"""Each use of torch's private API still does what cavcore.models.torch._compat relies on."""

import copy
from collections import OrderedDict

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from cavcore.models.torch import _compat

requires_onednn = pytest.mark.skipif(
    not torch.backends.mkldnn.is_available(), reason="needs oneDNN"
)


def record_checkpointed_calls(get_state, use_reentrant):
    """Return `get_state()` for each call of a checkpointed function, forward and backward."""
    states = []

    def compute_sine(inputs):
        states.append(get_state())
        return inputs.sin()

    inputs = torch.ones(2, requires_grad=True)
    output = torch.utils.checkpoint.checkpoint(compute_sine, inputs, use_reentrant=use_reentrant)
    output.sum().backward()
    assert_close(inputs.grad, inputs.cos())
    return states


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_recomputation_is_detected_as_backward(use_reentrant):
    assert record_checkpointed_calls(_compat.is_in_backward, use_reentrant) == [False, True]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_is_detected_in_the_forward_pass(use_reentrant):
    assert record_checkpointed_calls(_compat.is_in_checkpoint, use_reentrant)[0]
    assert not _compat.is_in_checkpoint()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_overrides_give_one_call_with_gradients(use_reentrant, monkeypatch):
    for name, value in _compat.get_checkpoint_overrides().items():
        monkeypatch.setattr(torch.utils.checkpoint, name, value)
    assert record_checkpointed_calls(torch.is_grad_enabled, use_reentrant) == [True]


def test_wrapper_attributes_name_the_wrapped_modules():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp.fully_sharded_data_parallel import FSDP_WRAPPED_MODULE

    wrappers = torch.compile(nn.Linear(2, 2), backend="eager"), checkpoint_wrapper(nn.Linear(2, 2))
    names = {name for wrapper in wrappers for name, _ in wrapper.named_children()}
    assert names | {FSDP_WRAPPED_MODULE} == set(_compat.WRAPPER_ATTRIBUTES)
    assert _compat.is_compiler_imported()


def test_data_parallel_copies_modules_with_the_replicate_method():
    assert _compat.REPLICATE_METHOD in nn.parallel.replicate.__code__.co_names
    module = nn.Sequential(nn.Tanh())
    replica = getattr(nn.Module, _compat.REPLICATE_METHOD)(module)
    assert replica is not module and replica[0] is module[0]


def test_autograd_node_names_identify_operators():
    matrix = torch.ones(2, 2, requires_grad=True)
    weighted_outputs = [
        nn.Linear(2, 2)(matrix),
        matrix @ matrix,
        matrix @ matrix[0],
        matrix[None].bmm(matrix[None]),
        nn.Conv1d(2, 2, 1)(matrix[None]),
        nn.LayerNorm(2)(matrix),
    ]
    for output in weighted_outputs:
        assert output.grad_fn.name().startswith(_compat.WEIGHTED_NODE_PREFIXES)
    for name, output in {
        "Sigmoid": matrix.sigmoid(),
        "Softmax": matrix.softmax(1),
        "LogSigmoid": functional.logsigmoid(matrix),
    }.items():
        assert output.grad_fn.name().startswith(name)


def test_exported_module_is_told_from_a_symbolic_trace():
    module = nn.Sequential(nn.Linear(2, 2))
    assert _compat.is_exported(torch.export.export(module, (torch.ones(1, 2),)).module())
    assert not _compat.is_exported(torch.fx.symbolic_trace(module))


def test_modules_that_preserve_the_channel_axis():
    preserving = nn.GELU(), nn.Dropout(), nn.MaxPool1d(2), nn.BatchNorm1d(2), nn.InstanceNorm1d(2)
    assert all(map(_compat.preserves_channel_axis, preserving))
    assert not _compat.preserves_channel_axis(nn.Flatten())


def test_view_base_is_the_original_tensor_object():
    tensor = torch.ones(4)
    assert _compat.get_view_base(tensor) is tensor
    assert _compat.get_view_base(tensor.view(2, 2)[0]) is tensor


def test_inplace_writes_are_counted():
    output = nn.Conv2d(1, 1, 1)(torch.ones(1, 1, 2, 2))
    assert _compat.count_inplace_writes(output) == 0
    assert _compat.count_inplace_writes(output.relu_()) == 1


def test_persistent_buffers_exclude_caches():
    module = nn.Module()
    module.register_buffer("cache", torch.zeros(1), persistent=False)
    module.register_buffer("scale", torch.ones(1))
    assert [buffer.item() for buffer in _compat.iterate_persistent_buffers(module)] == [1]


def test_state_dict_pre_hook_is_removed_from_a_deep_copy():
    module, calls = nn.Linear(2, 2), []

    def record_call(hooked_module, *_):
        calls.append(hooked_module)

    module.register_state_dict_pre_hook(record_call)
    duplicate = copy.deepcopy(module)
    _compat.remove_state_dict_pre_hook(duplicate, record_call)
    duplicate.state_dict()
    module.state_dict()
    assert calls == [module]


def test_state_metadata_gives_layers_their_version():
    module = nn.BatchNorm1d(2)
    state = OrderedDict(module.state_dict())
    del state["num_batches_tracked"]
    module.load_state_dict(state)  # without a version, the layer adds the key itself
    _compat.copy_state_metadata(module.state_dict(), state)
    assert module.load_state_dict(state, strict=False).missing_keys == ["num_batches_tracked"]


@requires_onednn
@torch.no_grad()
def test_onednn_convolutions_equal_the_public_operator():
    conv, inputs = nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2), torch.randn(2, 4, 8, 8)
    geometry = _compat.ConvolutionGeometry(conv.padding, conv.stride, conv.dilation, conv.groups)
    expected = conv(inputs)
    packed = _compat.pack_onednn_weight(conv.weight, geometry, inputs.shape)
    for relu in (False, True):
        actual = _compat.run_packed_convolution(inputs, packed, conv.bias, geometry, relu)
        assert_close(actual, expected.relu() if relu else expected)
    with torch.enable_grad():
        actual = _compat.run_onednn_convolution(inputs, conv.weight, conv.bias, geometry)
    assert_close(actual, expected)
    assert actual.grad_fn.name().startswith(_compat.WEIGHTED_NODE_PREFIXES)


@requires_onednn
@torch.no_grad()
def test_onednn_linear_equals_the_public_operator():
    linear, inputs = nn.Linear(4, 3), torch.randn(2, 5, 4)
    assert_close(_compat.run_onednn_linear(inputs, linear.weight, linear.bias), linear(inputs))
