# snakemake --profile config/profiles/slurm
executor: slurm
jobs: 50
retries: 2  # memory and time double with each attempt
latency-wait: 60
slurm-status-command: squeue  # works without accounting
# default-resources:
#   slurm_account: my_account
#   slurm_partition: my_partition
