# From examples to activations and gradients, and on to one Gram matrix per layer.

MANIFEST = "activations/manifests/{key}.json"
GRAM = "gram/{layer}/{key}/gram.h5"


# The manifest lists the shards that the job wrote, as activations/<layer>/<set>/<key>/<index>.h5.
rule extract:
    input:
        downloads=get_downloads,
        models=get_trained_models,
    output:
        manifest=RESULTS / MANIFEST,
    log:
        LOGS / "extract.{key}.log",
    benchmark:
        BENCHMARKS / "extract.{key}.tsv"
    wildcard_constraints:
        key=KEY_PATTERN,
    priority: FINDINGS_PRIORITY
    conda:
        MODEL_ENV
    threads: make_threads_function(make_estimator(MANIFEST))
    resources:
        **GPUS,
        **make_resource_functions(make_estimator(MANIFEST)),
    params:
        job=make_stages_param(MANIFEST),
        directory=get_directory,
    script:
        "../workflow_scripts/extract.py"


rule gram:
    input:
        manifests=select_inputs(GRAM, "activations/manifests/*.json"),
    output:
        gram=RESULTS / GRAM,
    log:
        LOGS / "gram.{layer}.{key}.log",
    benchmark:
        BENCHMARKS / "gram.{layer}.{key}.tsv"
    wildcard_constraints:
        key=KEY_PATTERN,
    priority: 1
    conda:
        "../envs/solver.yaml"
    threads: make_threads_function(make_estimator(GRAM))
    resources:
        **make_resource_functions(make_estimator(GRAM)),
    params:
        job=make_stages_param(GRAM),
        directory=get_directory,
    script:
        "../workflow_scripts/run_stages.py"
