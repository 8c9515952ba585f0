# From the config to examples that are known to be readable, and to a model that is identified.


rule download:
    output:
        directory=directory(RESULTS / "downloads/{name}/{key}"),
    log:
        LOGS / "download.{name}.{key}.log",
    benchmark:
        BENCHMARKS / "download.{name}.{key}.tsv"
    wildcard_constraints:
        name="[a-z0-9_]+",
        key=KEY_PATTERN,
    localrule: True  # compute nodes often have no network
    conda:
        "../envs/model.yaml"
    threads: 1
    resources:
        **make_resource_functions(lambda run, w: estimates.DOWNLOAD_RESOURCES),
    params:
        job=make_settings_param(
            lambda run, w: DownloadJob(name=w.name, download=study.downloads[w.name])
        ),
    script:
        "../workflow_scripts/download.py"


rule train:
    input:
        downloads=get_downloads,
    output:
        model=RESULTS / "model/{key}/model.safetensors",
    log:
        LOGS / "train.{key}.log",
    benchmark:
        BENCHMARKS / "train.{key}.tsv"
    wildcard_constraints:
        key=KEY_PATTERN,
    conda:
        "../envs/model.yaml"
    threads: 1
    resources:
        **make_resource_functions(
            lambda run, w: estimates.estimate_training(run.preparation.trainings[w.key])
        ),
    params:
        job=make_settings_param(lambda run, w: run.preparation.trainings[w.key]),
    script:
        "../workflow_scripts/train.py"


# The keys of all later files depend on the model that this loads.
checkpoint check:
    input:
        downloads=get_downloads,
        models=get_trained_models,
        run_id=make_rerun_trigger(INSPECTION_FILE, lambda run, w: not run.needs_check),
    output:
        inspection=RESULTS / INSPECTION_FILE,
    log:
        LOGS / "check.log",
    benchmark:
        BENCHMARKS / "check.tsv"
    conda:
        MODEL_ENV
    threads: make_threads_function(lambda run, w: run.preparation.resources)
    resources:
        **GPUS,
        **make_resource_functions(lambda run, w: run.preparation.resources),
    params:
        job=make_settings_param(lambda run, w: run.preparation.check),
        directory=get_directory,
    script:
        "../workflow_scripts/check.py"
