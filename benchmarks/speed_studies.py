"""Time of whole studies, and start-up time."""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import cavcore
from data import make_adult_config, make_image_config, make_large_image_config
from harness import (
    ROOT,
    Config,
    ProcessResult,
    format_duration,
    format_table,
    make_snakemake_command,
    measure_cold_run,
    measure_process,
    time_call,
)

_SMALL_FIT_SCRIPT = """
import cavcore
cavcore.fit_cavs([[1.0, 2], [2, 3]], [[0.0, 1], [1, 0]], [[0, 1]])
"""
_ALL_SOLVERS_SCRIPT = """
import numpy as np, cavcore
for width, rows in (8, 50), (40_000, 300), (300, 2000):
    pool = np.random.default_rng(0).standard_normal((rows, width), np.float32)
    for method in "logistic", "hinge", "dom":
        cavcore.fit_cavs(pool[:9] + 1, pool, cavcore.draw_random_sets(rows, rows, 4), method)
"""
_IN_PROCESS_SCRIPT = """
import json, sys, time, cavcore
times = [time.perf_counter()]
results = cavcore.run_study(sys.argv[1])
times.append(time.perf_counter())
for step in (results.plot, lambda: dict(results.tables), results.report):
    step()
    times.append(time.perf_counter())
print("\\n" + json.dumps([end - start for start, end in zip(times, times[1:])]))
"""


def _run_python(*arguments: str, **popen_options: Any) -> ProcessResult:
    return measure_process([sys.executable, *arguments], **popen_options)


def _parse_last_line(result: ProcessResult) -> Any:
    return json.loads(result.output.splitlines()[-1])


def benchmark_captum(image_directory: Path) -> str:
    """Time the same ResNet-50 study in cavcore and in Captum, by stage."""
    config = make_image_config(image_directory, pool_size=500, concept_size=50)
    config |= {"name": "against_captum", "cav": {"methods": ["hinge"], "n_random": 50, "runs": 10}}
    config["classes"]["zebra"]["limit"] = 50
    measure_cold_run(config, "scores")  # compiles the solvers and downloads the model
    workflow = measure_cold_run(config, "scores")
    captum = _run_python(str(ROOT / "benchmarks/captum_study.py"), str(image_directory))
    nested = _parse_last_line(captum)
    captum_fitting = nested["cavs"] - nested["activations"]
    stages = {  # Captum's seconds, and cavcore's rule
        "activations and gradients (cavcore also loads the model)": (
            nested["all"] - captum_fitting,
            "extract",
        ),
        "validating the data and identifying the model": (None, "check"),
        "effects": (None, "measure_findings"),
        "Gram matrices": (None, "gram"),
        "CAVs: 60 in Captum; about 9,000 with cavcore's intervals and `random_p`": (
            captum_fitting,
            "fit_scores",
        ),
    }
    overhead = workflow.seconds - workflow.sum_rule_seconds(*(rule for _, rule in stages.values()))
    durations = [
        *((name, time, workflow.sum_rule_seconds(rule)) for name, (time, rule) in stages.items()),
        ("start-up and other overhead", captum.seconds - nested["all"], overhead),
        ("**total**", captum.seconds, workflow.seconds),
    ]
    rows = [
        [name, "" if baseline is None else format_duration(baseline), format_duration(seconds)]
        for name, baseline, seconds in durations
    ]
    rows.append(["peak memory", f"{captum.peak_gb:.1f} GB", f"{workflow.peak_gb:.1f} GB"])
    rows.append(["speedup", "", f"**{captum.seconds / workflow.seconds:.1f}x**"])
    return format_table(["stage", "Captum 0.9", "cavcore"], rows)


def _time_rerun(config: Config, *targets: str) -> str:
    return format_duration(measure_process(make_snakemake_command(config, *targets)).seconds)


def _measure_default_study() -> list[list[str]]:
    config = make_adult_config()
    with tempfile.TemporaryDirectory() as cache_directory:
        first_run = measure_cold_run(config, env=os.environ | {"NUMBA_CACHE_DIR": cache_directory})
    _run_python("-c", _ALL_SOLVERS_SCRIPT)  # the remaining runs are timed without compilation
    two_cores, sixteen_cores = (measure_cold_run(config, cores=n).seconds for n in (2, 16))
    return [
        ["default study, first run, including compilation", first_run.format_cost()],
        ["default study, solvers already compiled, `--cores 2`", format_duration(two_cores)],
        ["the same with `--cores 16`", format_duration(sixteen_cores)],
        ["default study, already up to date", _time_rerun(config)],
        [
            "default study, after changing a figure option",
            _time_rerun(config | {"figures": {"dpi": 200}}),
        ],
        [
            "default study, one figure requested by its path",
            _time_rerun(config, "results/adult/figures/scores.svg"),
        ],
    ]


def benchmark_studies(image_directory: Path) -> str:
    """Time the default study and the image study through the workflow, and their reruns."""
    rows, config = _measure_default_study(), make_image_config(image_directory)
    result = measure_cold_run(config)
    rows.append(["image study, pool of 1,000", result.format_cost()])
    for stage, rules in {
        "extracting activations": ["extract"],
        "measuring effects": ["measure_findings"],
        "locating the concepts in examples": ["measure_strongest"],
        "Gram matrices, statistics and export": ["gram", "fit", "tabulate", "export"],
    }.items():
        rows.append([f"image study: {stage}", format_duration(result.sum_rule_seconds(*rules))])
    rows.append(["image study, already up to date", _time_rerun(config)])
    return format_table(["run", "time and memory"], rows)


def benchmark_stages(image_directory: Path) -> str:
    """Time each rule of a larger image study. Concurrent jobs make the sum exceed the total."""
    result = measure_cold_run(make_large_image_config(image_directory))
    rules = sorted(result.seconds_by_rule.items(), key=lambda item: item[1], reverse=True)
    rows = [[f"`{rule}`", format_duration(seconds)] for rule, seconds in rules]
    return format_table(["rule", "time"], [*rows, ["the whole run", result.format_cost()]])


def benchmark_in_process(image_directory: Path) -> str:
    """Time the default study and the image study through `run_study`, each in a new process."""
    rows = []
    for config in (make_adult_config(), make_image_config(image_directory)):
        file = Path(f"{config['name']}.json")
        file.write_text(json.dumps(config))
        durations = _parse_last_line(_run_python("-c", _IN_PROCESS_SCRIPT, str(file)))
        rows.append([config["name"], *map(format_duration, durations)])
    return format_table(["study", "`run_study`", "`plot`", "all other tables", "`report`"], rows)


def benchmark_textures(image_directory: Path) -> str:
    """Write the README's figure, and return the findings and top classes that it is based on."""
    config = make_image_config(image_directory)
    config["classes"] = {"zebra": {}, "crossword": {"index": 918}}
    config["concepts"]["chequered"] = str(image_directory / "concepts" / "chequered")
    results = cavcore.run_study(config)
    results.plot("findings").savefig(ROOT / "docs" / "figures" / "images_effects.png", dpi=130)
    return f"{results}\n{results.tables['top_classes'].query('rank == 1')}"


def benchmark_start_up(_image_directory: Path) -> str:
    """Time the import, one small fit and the compilation of all solvers, each in a new process."""
    _run_python("-c", _SMALL_FIT_SCRIPT)  # fills the cache of compiled solvers
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
        compilation = _run_python("-c", _ALL_SOLVERS_SCRIPT, env=environment)
    durations = {
        "`import cavcore`": time_call(lambda: _run_python("-c", "import cavcore"), 5),
        "one small fit": time_call(lambda: _run_python("-c", _SMALL_FIT_SCRIPT), 5),
        "first compilation of every solver": compilation.seconds,
    }
    rows = [[name, format_duration(seconds)] for name, seconds in durations.items()]
    return format_table(["operation", "time"], rows)
