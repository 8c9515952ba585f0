# TCAV with exact CAVs: examples -> activations -> Gram matrix -> statistics -> tables -> report.

from snakemake.utils import min_version

min_version("9.27")


include: "rules/common.smk"


rule all:
    default_target: True
    input:
        tables=[RESULTS / file for name in REPORTED_ANALYSES for file in list_analysis_files(name)],
        cavs=get_default_cav_files,
        figures=RESULTS / FIGURE_COPIES,
        report=RESULTS / "report.html",
        examples=get_default_example_files,


for analysis in ANALYSES:

    rule:
        name:
            analysis
        input:
            [RESULTS / file for file in list_analysis_files(analysis)],


rule cavs:
    input:
        get_cav_files,


rule figures:
    input:
        RESULTS / FIGURE_COPIES,


rule report:
    input:
        report=RESULTS / "report.html",
        examples=get_default_example_files,


include: "rules/examples.smk"
include: "rules/extraction.smk"
include: "rules/statistics.smk"
include: "rules/report.smk"


if "--unlock" in sys.argv:  # Snakemake evaluates no rule for it
    with stop_on_input_error():
        acquire_lock(Path(get_directory()), on_cluster=False, unlock=True)
