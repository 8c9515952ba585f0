# From activations to effects, from Gram matrices to CAVs, and from both to tables.

CAVS = "cavs/{layer}.h5"

for analysis in MODEL_ANALYSES:
    statistics_file = f"statistics/{analysis}/all/{{key}}/0.h5"

    rule:
        name:
            f"measure_{analysis}"
        input:
            manifests=select_inputs(statistics_file, "activations/manifests/*.json"),
            downloads=get_downloads,
            models=get_trained_models,
        output:
            statistics=RESULTS / statistics_file,
        log:
            LOGS / f"measure_{analysis}.{{key}}.log",
        benchmark:
            BENCHMARKS / f"measure_{analysis}.{{key}}.tsv"
        wildcard_constraints:
            key=KEY_PATTERN,
        priority: FINDINGS_PRIORITY if analysis == "findings" else 0
        conda:
            MODEL_ENV
        threads: make_threads_function(make_estimator(statistics_file))
        resources:
            **GPUS,
            **make_resource_functions(make_estimator(statistics_file)),
        params:
            job=make_stages_param(statistics_file),
            directory=get_directory,
        script:
            "../workflow_scripts/run_stages.py"


for analysis in CAV_ANALYSES:
    statistics_file = f"statistics/{analysis}/{{layer}}/{{key}}/{{shard}}.h5"

    rule:
        name:
            f"fit_{analysis}"
        input:
            gram=select_inputs(statistics_file, "gram/*/*/gram.h5"),
        output:
            statistics=RESULTS / statistics_file,
        log:
            LOGS / f"fit_{analysis}.{{layer}}.{{key}}.{{shard}}.log",
        benchmark:
            BENCHMARKS / f"fit_{analysis}.{{layer}}.{{key}}.{{shard}}.tsv"
        wildcard_constraints:
            key=KEY_PATTERN,
        priority: int(analysis == "variability")  # the longest jobs must not be the last
        conda:
            "../envs/solver.yaml"
        threads: make_threads_function(make_estimator(statistics_file))
        resources:
            **make_resource_functions(make_estimator(statistics_file)),
        params:
            job=make_stages_param(statistics_file),
            directory=get_directory,
        script:
            "../workflow_scripts/run_stages.py"


for analysis in ANALYSES:
    record_file = get_record_file(analysis)

    rule:
        name:
            f"tabulate_{analysis}"
        input:
            statistics=select_inputs(record_file, "statistics/*/*/*/*.h5"),
            run_id=make_rerun_trigger(
                record_file, lambda run, w, name=analysis: run.are_tables_current(name)
            ),
        output:
            tables=[
                report(RESULTS / table, caption="captions/table.rst", category="Tables")
                for table in list_table_files(analysis)
            ],
            record=RESULTS / record_file,
        log:
            LOGS / f"tabulate_{analysis}.log",
        benchmark:
            BENCHMARKS / f"tabulate_{analysis}.tsv"
        priority: 2 * FINDINGS_PRIORITY if analysis == "findings" else 0
        conda:
            "../envs/solver.yaml"
        threads: 1
        resources:
            **make_resource_functions(make_estimator(record_file)),
        params:
            job=make_stages_param(record_file),
            directory=get_directory,
        script:
            "../workflow_scripts/run_stages.py"


rule export_cavs:
    input:
        gram=select_inputs(CAVS, "gram/*/*/gram.h5"),
        manifests=select_inputs(CAVS, "activations/manifests/*.json"),
        run_id=make_rerun_trigger(CAVS, lambda run, w: run.is_cav_file_current(CAVS.format(**w))),
    output:
        cavs=RESULTS / CAVS,
    log:
        LOGS / "export_cavs.{layer}.log",
    benchmark:
        BENCHMARKS / "export_cavs.{layer}.tsv"
    wildcard_constraints:
        layer="[^/]+",
    conda:
        "../envs/solver.yaml"
    threads: make_threads_function(make_estimator(CAVS))
    resources:
        **make_resource_functions(make_estimator(CAVS)),
    params:
        job=make_stages_param(CAVS),
        directory=get_directory,
    script:
        "../workflow_scripts/export_cavs.py"
