# From tables to figures and the report, which need nothing else, and the page of examples.

REPORTED_TABLES = [RESULTS / file for name in REPORTED_ANALYSES for file in list_table_files(name)]
DRAWING = estimates.estimate_drawing(sum(len(setup.layers) for setup in study.setups.values()))


report: "captions/workflow.rst"


# Snakemake deletes a job's outputs before it starts. So the output is a directory of copies, and
# the job replaces the files under figures/ itself, once all are drawn.
rule draw_figures:
    input:
        tables=REPORTED_TABLES,
        run_id=make_rerun_trigger(
            FIGURE_COPIES, lambda run, w: page_planning.are_figures_current(run)
        ),
    output:
        copies=report(
            directory(RESULTS / FIGURE_COPIES),
            patterns=["{figure}.png"],
            caption="captions/figure.rst",
            category="Figures",
        ),
    log:
        LOGS / "draw_figures.log",
    benchmark:
        BENCHMARKS / "draw_figures.tsv"
    conda:
        "../envs/figures.yaml"
    threads: make_threads_function(lambda run, w: DRAWING)
    resources:
        **make_resource_functions(lambda run, w: DRAWING, megabytes_per_input_megabyte=10),
    params:
        job=make_settings_param(lambda run, w: page_planning.plan_figures(run)),
        directory=get_directory,
    script:
        "../workflow_scripts/draw_figures.py"


rule draw_figure:
    input:
        tables=query_files(lambda run, w: list_table_files(page_planning.get_analysis(w.figure))),
        run_id=make_rerun_trigger(
            "figures/{figure}.{format}",
            lambda run, w: page_planning.is_figure_current(run, w.figure, w.format),
        ),
    output:
        figure=RESULTS / "figures/{figure}.{format}",
    log:
        LOGS / "draw_figure.{figure}.{format}.log",
    benchmark:
        BENCHMARKS / "draw_figure.{figure}.{format}.tsv"
    wildcard_constraints:
        figure=f"({'|'.join(FIGURES)})(_[1-9][0-9]*)?",
        format="png|pdf|svg",
    conda:
        "../envs/figures.yaml"
    threads: 1
    resources:
        **make_resource_functions(
            lambda run, w: estimates.estimate_drawing(1), megabytes_per_input_megabyte=10
        ),
    params:
        job=make_settings_param(lambda run, w: page_planning.plan_figure(run, w.figure)),
        directory=get_directory,
    script:
        "../workflow_scripts/draw_figure.py"


rule write_report:
    input:
        tables=REPORTED_TABLES,
        records=[RESULTS / get_record_file(name) for name in REPORTED_ANALYSES],
        figures=RESULTS / FIGURE_COPIES,
        run_id=make_rerun_trigger(
            "report.html", lambda run, w: page_planning.is_report_current(run)
        ),
    output:
        report=report(RESULTS / "report.html", caption="captions/report.rst", category="Answer"),
    log:
        LOGS / "write_report.log",
    benchmark:
        BENCHMARKS / "write_report.tsv"
    conda:
        "../envs/figures.yaml"
    threads: 1
    resources:
        **make_resource_functions(
            lambda run, w: estimates.PAGE_RESOURCES, megabytes_per_input_megabyte=10
        ),
    params:
        job=make_settings_param(lambda run, w: page_planning.plan_report(run)),
        directory=get_directory,
    script:
        "../workflow_scripts/write_report.py"


rule write_examples:
    input:
        statistics=query_files(lambda run, w: page_planning.list_examples_page_inputs(run)),
        effects=RESULTS / "tables/example_effects.csv",
        run_id=make_rerun_trigger(
            "examples.html", lambda run, w: page_planning.is_examples_page_current(run)
        ),
    output:
        page=RESULTS / "examples.html",
    log:
        LOGS / "write_examples.log",
    benchmark:
        BENCHMARKS / "write_examples.tsv"
    conda:
        "../envs/figures.yaml"
    threads: 1
    resources:
        **make_resource_functions(
            lambda run, w: estimates.PAGE_RESOURCES, megabytes_per_input_megabyte=10
        ),
    params:
        job=make_settings_param(lambda run, w: page_planning.plan_examples_page(run)),
        directory=get_directory,
    script:
        "../workflow_scripts/write_examples.py"
