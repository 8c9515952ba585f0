"""Run benchmarks, print their tables, and write the tables that the docs show into the docs.

The benchmark `name` is the function `benchmark_<name>` of the module that `GROUPS` lists it under.
It takes the image directory and returns a Markdown table.
"""

import argparse
import importlib
import os
from pathlib import Path

from harness import ROOT, publish_table

GROUPS = {
    "speed": {
        "speed_fits": ["fits", "threads"],
        "speed_extraction": ["extraction", "onednn"],
        "speed_effects": ["effects", "bfloat16"],
        "speed_growth": ["growth"],
        "speed_scale": ["tenfold", "scale"],
        "speed_studies": ["start_up", "studies", "in_process", "captum"],
    },
    "components": {
        "speed_fits": ["dom", "gram"],
        "speed_calls": ["calls", "live_calls"],
        "speed_studies": ["stages"],
    },
    "repair": {"repair": ["erasing", "locating"]},
    "dirty": {"dirty_data": ["false_alarms", "crops", "clearings", "power", "grouped_scores"]},
    "readme": {"speed_studies": ["textures"]},
    "trust": {
        "calibration": [
            "ignored",
            "step_coverage",
            "false_positives",
            "coverage",
            "forecasts",
            "plans",
            "optimiser",
        ]
    },
}


def main() -> None:
    """Run the benchmarks that the command line names, in results/benchmarks/."""
    benchmarks = [
        (group, module, name)
        for group, modules in GROUPS.items()
        for module, names in modules.items()
        for name in names
    ]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", type=Path, help="the image directory; see docs/speed.md")
    parser.add_argument(
        "names",
        nargs="+",
        choices=[*GROUPS, *(name for *_, name in benchmarks)],
        metavar="name",
        help="a group or a single benchmark: %(choices)s",
    )
    arguments = parser.parse_args()
    image_directory = arguments.images.resolve()
    output_directory = ROOT / "results" / "benchmarks"
    output_directory.mkdir(parents=True, exist_ok=True)
    os.chdir(output_directory)
    for group, module, name in benchmarks:
        if group in arguments.names or name in arguments.names:
            run_benchmark = getattr(importlib.import_module(module), f"benchmark_{name}")
            publish_table(name, run_benchmark(image_directory))


if __name__ == "__main__":
    main()
