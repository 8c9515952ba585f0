"""The settings of the jobs that draw figures and write pages, and the default targets."""

from collections.abc import Iterable

from cavcore.analyses.registry import (
    ANALYSES,
    ANALYSIS_BY_TABLE,
    EXAMPLE_ANALYSES,
    REPORTED_ANALYSES,
)
from cavcore.pipeline.stages import list_analysis_files
from cavcore.visualization.figures.registry import FIGURES, parse_page_name
from cavcore.workflow.job_settings import ExamplesJob, FigureJob, ReportJob
from cavcore.workflow.publishing import EXAMPLES_FILE, REPORT_FILE
from cavcore.workflow.run import StudyRun


def get_analysis(page_name: str) -> str:
    """Return the analysis whose table a figure such as `scores_2` shows."""
    return ANALYSIS_BY_TABLE[FIGURES[parse_page_name(page_name)[0]].table]


def list_default_cav_files(run: StudyRun) -> list[str]:
    """Return the CAV files, unless the examples would have to be extracted again for them alone."""
    if run.copied_table_keys:
        return []
    needs_extraction = any(run.plan.count_pending_rows(run.directory))
    return (
        []
        if needs_extraction and all(map(run.are_tables_current, ANALYSES))
        else [*run.plan.exports]
    )


def list_default_example_files(run: StudyRun) -> list[str]:
    """Return the page of examples and its tables, unless the examples are not here."""
    tables = (file for name in EXAMPLE_ANALYSES for file in list_analysis_files(name))
    return [] if run.copied_table_keys else [EXAMPLES_FILE, *tables]


def plan_examples_page(run: StudyRun) -> ExamplesJob:
    """Return the settings of the page of examples."""
    stages = {name: run.plan.tabulations[name] for name in EXAMPLE_ANALYSES}
    return ExamplesJob(
        study_name=run.study.name,
        concepts=run.study.concept_names,
        table_keys={name: stage.key for name, stage in stages.items()},
        files={
            model: [file for stage in stages.values() for file in stage.parts[model]]
            for model in run.plan.models
        },
        software=run.software.digest_script("write_examples", "figures"),
    )


def list_examples_page_inputs(run: StudyRun) -> list[str]:
    """Return the partial results that the page of examples shows."""
    return sorted({file for name in EXAMPLE_ANALYSES for file in run.plan.tabulations[name].inputs})


def is_examples_page_current(run: StudyRun) -> bool:
    """Return whether the stored page has the key of those settings."""
    return run.is_result_current(EXAMPLES_FILE, plan_examples_page(run).key)


def plan_figures(run: StudyRun, analyses: Iterable[str] = REPORTED_ANALYSES) -> FigureJob:
    """Return the settings for drawing the figures of `analyses`."""
    chart_modules = sorted({entry.module for entry in FIGURES.values()})
    return FigureJob(
        figures=run.study.figures,
        table_keys={name: run.get_table_key(name) for name in analyses},
        # Both rules that draw run the same code, so either one's file serves the other.
        software=run.software.digest_script("draw_figures", "figures", *chart_modules),
    )


def are_figures_current(run: StudyRun) -> bool:
    """Return whether all figures were drawn with those settings."""
    key = plan_figures(run).key
    return run.results.publisher.are_figures_current(key)


def plan_figure(run: StudyRun, page_name: str) -> FigureJob:
    """Return the settings for drawing one figure."""
    return plan_figures(run, [get_analysis(page_name)])


def is_figure_current(run: StudyRun, page_name: str, suffix: str) -> bool:
    """Return whether one figure's file has the key of those settings."""
    key = plan_figure(run, page_name).get_figure_key(get_analysis(page_name))
    return run.is_result_current(f"figures/{page_name}.{suffix}", key)


def plan_report(run: StudyRun) -> ReportJob:
    """Return the settings of the report."""
    has_examples = list_default_example_files(run) or run.results.has_files([EXAMPLES_FILE])
    return ReportJob(
        study_name=run.study.name,
        config=run.study.dump_for_report(),
        figure_job=plan_figures(run),
        examples_file=EXAMPLES_FILE if has_examples else None,
        software=run.software.digest_script("write_report", "figures"),
    )


def is_report_current(run: StudyRun) -> bool:
    """Return whether the stored report has the key of those settings."""
    return run.is_result_current(REPORT_FILE, plan_report(run).key)
