# Snakemake applies this profile by itself, also together with --profile.

# cavcore's keys already cover settings, inputs and code. Snakemake's other triggers would only add
# reruns after the workflow is reinstalled or the results are copied.
rerun-triggers: [mtime]
# What a killed run left unfinished is always safe to redo.
rerun-incomplete: true
# Snakemake's lock stays behind after `kill -9`. cavcore holds its own, which ends with the process.
nolock: true
