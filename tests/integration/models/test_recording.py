"""Capturing a layer and shifting it, with and without a replay of the earlier calls."""

from functools import partial

import pytest
import torch

from cavcore.extraction.metadata import Site
from cavcore.models.recording import CallRecorder


@pytest.mark.parametrize(("use_replay", "expected_call_count"), [(False, 4), (True, 1)])
def test_shifted_pass_changes_only_the_selected_call(use_replay, expected_call_count):
    first, shared, last = object(), object(), object()
    calls, captured = [], {}

    def double_tensor(module, tensor):
        calls.append(module)
        return 2 * tensor

    def run_model(recorder):
        calls.clear()
        tensor = torch.ones(1)
        for module in (first, shared, shared, last):
            output = recorder.run_call(module, partial(double_tensor, module, tensor))
            tensor = recorder.finish_call(module, output)
        return tensor

    sites = [Site(module="shared", call=call, calls=2, output=0, batch_axis=0) for call in (1, 2)]
    recorder = CallRecorder([(shared, site) for site in sites], captured.setdefault, use_replay)
    assert run_model(recorder) == 16
    assert captured == {0: 4, 1: 8}
    assert run_model(recorder.make_shifted_pass(1, lambda tensor: tensor + 1)) == 18
    assert len(calls) == expected_call_count
