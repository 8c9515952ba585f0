"""A key follows from a job's settings, its inputs and the software that it runs."""

import pytest

from cavcore.analyses.registry import ANALYSES
from cavcore.pipeline import stages
from cavcore.visualization.figures.registry import FIGURES
from cavcore.workflow.software import (
    IGNORED_MODULES,
    Software,
    find_dependencies,
    list_stage_modules,
)
from studies import ROOT, count_jobs, run_workflow, write_stored_study

STAGES = ["extract", "gram", "fit_scores", "tabulate_scores", "draw_figures", "write_report"]


@pytest.mark.parametrize(
    ("file", "new_line", "first_rerun"),
    [
        ("cavcore/extraction/pooling.py", "NEW = 1", "extract"),
        ("cavcore/extraction/pooling.py", "# a comment", None),
        ("cavcore/linalg/duplicates.py", "NEW = 1", "gram"),
        ("cavcore/cav/solvers/logistic_dual.py", "NEW = 1", "fit_scores"),
        ("cavcore/io/tables.py", "NEW = 1", "tabulate_scores"),
        ("cavcore/pipeline/stages.py", "NEW = 1", "extract"),
        ("workflow_scripts/write_report.py", "NEW = 1", "write_report"),
        ("cavcore/visualization/figures/curves.py", "NEW = 1", "draw_figures"),
        ("cavcore/visualization/report/templates/summary.html.jinja", "<p>", "write_report"),
    ],
)
def test_changed_code_reruns_its_stage(
    finished_study, copied_snakefile, file, new_line, first_rerun
):
    with open(copied_snakefile.parent / file, "a") as source:
        source.write(f"{new_line}\n")
    jobs = count_jobs(run_workflow(*finished_study, "-n", snakefile=copied_snakefile))
    assert [s for s in STAGES if s in jobs] == (
        STAGES[STAGES.index(first_rerun) :] if first_rerun else []
    )


def test_a_job_loads_no_module_outside_its_key(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import atexit, sys\n"
        "@atexit.register\n"
        "def record_modules(program=sys.modules['__main__']):\n"
        "    if hasattr(program, 'bootstrap'):\n"
        "        with open(program.snakemake.rule + '.loaded', 'a') as file:\n"
        "            modules = [n for n in sys.modules if n.startswith('cavcore.')]\n"
        "            files = [n for n in modules if not hasattr(sys.modules[n], '__path__')]\n"
        "            print(*files, file=file)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    run_workflow(tmp_path, write_stored_study(tmp_path) | {"layers": ["narrow"]}, fork=False)
    analyses = [f"cavcore.analyses.{name}" for name in ANALYSES]
    methods = ["cavcore.cav.methods.logistic", "cavcore.cav.methods.dom"]
    source, script_modules = "cavcore.extraction.stored_source", Software(ROOT).list_script_modules
    roots = {
        "check": [*script_modules("check"), source],
        "extract": [*list_stage_modules(stages.Extract), source],
        "gram": list_stage_modules(stages.Reduce),
        "export_cavs": [*list_stage_modules(stages.Export), *methods],
        "draw_figures": [
            *script_modules("draw_figures"),
            *analyses,
            *(e.module for e in FIGURES.values()),
        ],
        "write_report": [*script_modules("write_report"), *analyses],
        "write_examples": script_modules("write_examples"),
    }
    for name, module in zip(ANALYSES, analyses, strict=True):
        roots[f"measure_{name}"] = [*list_stage_modules(stages.Measure), source, module]
        roots[f"fit_{name}"] = [*list_stage_modules(stages.Fit), *methods, module]
        roots[f"tabulate_{name}"] = [*list_stage_modules(stages.Tabulate), module]
    # These define the jobs' settings, keep the log and publish files.
    infrastructure = find_dependencies("cavcore.workflow.publishing", "cavcore.workflow.lock")
    infrastructure |= find_dependencies("cavcore.workflow.inspection", "cavcore.pipeline.store")
    infrastructure |= {"cavcore.pipeline.stages", "cavcore.analyses.base", "cavcore.config.options"}
    infrastructure |= {"cavcore.config.defaults", "cavcore.utils.tables", "cavcore.utils.threads"}
    files = list(tmp_path.glob("*.loaded"))
    assert len(files) == 18
    for file in files:
        loaded = set(file.read_text().split()) - set(IGNORED_MODULES)
        assert loaded <= find_dependencies(*roots[file.stem]) | infrastructure, file.stem
