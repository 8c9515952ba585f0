"""With any value for one argument, a public function succeeds or raises `InputError`."""

from itertools import product

import numpy as np
import pytest
import torch

import cavcore

ROWS = np.random.default_rng(0).standard_normal((40, 3)).astype(np.float32)
INVALID_VALUES = [
    *(None, "x", "", b"x", -1, 0, 2.5, float("nan"), True, 10**30, object(), len),
    *([], ["x"], [[1], [1, 2]], {}, {"x": 1}, {1}, np.ones((2, 2, 2)), np.array(["a", "b"])),
]
FIT_OPTIONS = {"n_random": 4, "method": "dom", "seed": 0, "penalty": None, "class_weight": None}
SETS = {"concept": ROWS[:9] + 1, "pool": ROWS}
TEST_OPTIONS = {"gradients": ROWS, "runs": 2, "permutations": 2} | FIT_OPTIONS


def wrap_context_method(method):
    def run_inside_context(**arguments):
        with method(**arguments) as net:
            net(torch.zeros(2, 3))

    return run_inside_context


@pytest.fixture(scope="module")
def public_calls():
    """Return each public function with its baseline arguments, by a name for error messages."""
    net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    study = {"model": net, "layers": ["0"], "random": ROWS, "concepts": {"c": ROWS + 1}}
    study |= {"classes": {"k": {"index": 0}}, "pooling": None, "effects": None, "attributes": None}
    results, tcav, draws = cavcore.run_study(**study), cavcore.Tcav(net, 0), [[0, 1], [2, 3]]
    cavs, layer = cavcore.fit_cavs(**SETS, draws=draws), {"model": net, "target_layer": 0}
    edit_arguments = {"net": net, "concept": "c", "layer": "0", "model": None}
    options = dict.fromkeys(
        ["call", "output", "task", "model_output", "pooling", "preprocess", "mask"]
    )
    significance = cavcore.significance(**SETS, **TEST_OPTIONS)
    hinge_options = {"method": "hinge", "seed": 0, "penalty": None, "class_weight": None}

    def fit_with_threads(count):
        try:
            cavcore.set_threads(count)
            cavcore.fit_cavs(**SETS, draws=draws)
        finally:
            cavcore.set_threads(None)

    return {
        "run_study": (cavcore.run_study, study),
        "config": (lambda config: cavcore.run_study(config), {"config": study}),
        "concept": (lambda c: cavcore.run_study(study, concepts={"c": c}), {"c": ROWS + 1}),
        "class": (
            lambda **k: cavcore.run_study(study, classes={"k": k}),
            {"index": 0, "examples": None},
        ),
        "load_results": (cavcore.load_results, {"directory": None}),
        "report": (lambda path: isinstance(path, str) or results.report(path), {"path": 0}),
        "tables": (lambda name: results.tables[name], {"name": "findings"}),
        "plot": (lambda figure, page: results.plot(figure, page), {"figure": "effects", "page": 0}),
        "steer": (
            wrap_context_method(results.steer),
            edit_arguments | {"strength": 1, "positions": "all"},
        ),
        "erase": (wrap_context_method(results.erase), edit_arguments),
        "locate": (results.locate, edit_arguments | {"inputs": ROWS, "preprocess": None}),
        "Tcav": (
            lambda **k: cavcore.Tcav(**k).gradients(ROWS, 0),
            layer | options | {"batch_size": 64, "target": "auto"},
        ),
        "score": (tcav.score, {"inputs": ROWS, "label": 0, "cav": np.ones(3)}),
        "Cav": (
            lambda **k: cavcore.Cav(**k)(ROWS + 1, ROWS),
            layer | {"classifier": "SGD", "test_fraction": 0.2, "verbose": True},
        ),
        "fit": (cavcore.Cav(**layer), {"positive_dataset": ROWS + 1, "negative_dataset": ROWS}),
        "fit_cavs": (cavcore.fit_cavs, SETS | {"draws": draws} | hinge_options),
        "sgd": (
            lambda seed: cavcore.fit_cavs(**SETS, draws=draws, method="sgd", seed=seed),
            {"seed": 0},
        ),
        **{name: (getattr(cavs, name), {"gradients": ROWS}) for name in ("tcav", "alignment")},
        "draw_random_sets": (
            cavcore.draw_random_sets,
            dict.fromkeys(["pool_size", "n_random", "count", "seed"], 2),
        ),
        "significance": (cavcore.significance, SETS | TEST_OPTIONS),
        "relative": (cavcore.relative_significance, {"concepts": SETS} | TEST_OPTIONS),
        "plan": (significance.plan, {"margin": 0.1}),
        "plan_direction": (cavcore.plan_direction, SETS | FIT_OPTIONS | {"cosine": 0.9}),
        "variability": (
            cavcore.variability,
            SETS | FIT_OPTIONS | {"gradients": None, "draws": 2, "repeats": 1, "budget": None},
        ),
        "set_threads": (fit_with_threads, {"count": 1}),
    }


def test_invalid_arguments_raise_only_input_error(public_calls, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unexpected_errors = []
    for name, (function, arguments) in public_calls.items():
        for key, value in product(arguments, INVALID_VALUES):
            try:
                function(**arguments | {key: value})
            except cavcore.InputError:
                pass
            except Exception as error:
                unexpected_errors.append(f"{name}({key}={str(value)[:20]!r}): {error!r:.100}")
    assert not unexpected_errors, "\n".join(unexpected_errors)
