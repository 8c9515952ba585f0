# snakemake --profile config/profiles/generic
# For any scheduler with a submit command that prints a job id. This one is for PBS.
executor: cluster-generic
cluster-generic-submit-cmd: >-
  qsub -V -l walltime=0:{resources.runtime}:00
  -l select=1:ncpus={threads}:mem={resources.mem_mb}mb$(test {resources.gpu} = 0 || echo :ngpus={resources.gpu})
cluster-generic-cancel-cmd: qdel
default-resources:
  gpu: 0
# These two notice a job that the scheduler has killed, whichever scheduler that is.
jobscript: jobscript.sh
cluster-generic-sidecar-cmd: watch.sh
jobs: 50
retries: 2  # memory and time double with each attempt
latency-wait: 60
