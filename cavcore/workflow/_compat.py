"""The uses of Snakemake's `workflow` object, whose attributes Snakemake does not document.

All but `clear_checkpoint_reasons` only read the options of the command line.
"""

from typing import Any, NamedTuple


class Invocation(NamedTuple):
    """How Snakemake was started."""

    is_job: bool = False  # it runs one job for another Snakemake process, as on a cluster's node
    is_real_run: bool = False  # it schedules jobs, unlike a dry run, a report or --touch
    on_cluster: bool = False
    uses_conda: bool = False
    is_quiet: bool = False
    forces_all: bool = False
    forced: frozenset[str] = frozenset()  # the rules and files that the user has forced

    def is_forced(self, *name_parts: str) -> bool:
        """Return whether a rule or a file whose name has any of `name_parts` is forced."""
        return self.forces_all or any(part in name for name in self.forced for part in name_parts)


def get_invocation(workflow: Any) -> Invocation:
    """Read the options. The executor is known only once Snakemake builds the graph of jobs."""
    is_job, dag = not workflow.is_main_process, workflow.dag_settings
    executes = workflow.executor_plugin is not None and not (workflow.dryrun or workflow.touch)
    methods = workflow.deployment_settings.deployment_method
    return Invocation(
        is_job=is_job,
        is_real_run=executes and not is_job,
        on_cluster=bool(workflow.non_local_exec or workflow.remote_exec),
        uses_conda=any(method.name == "CONDA" for method in methods),
        is_quiet=any(level.name == "ALL" for level in workflow.output_settings.quiet or ()),
        forces_all=dag.forceall,
        forced=frozenset(map(str, [*dag.forcerun, *(dag.targets if dag.forcetargets else ())])),
    )


def clear_checkpoint_reasons(workflow: Any) -> None:
    """Let Snakemake decide afresh about the jobs that were waiting for a checkpoint.

    It does so for the jobs that ask for the checkpoint, but not for those downstream of them.
    Without this, a user's own rule would run again after every check of an unchanged model.
    """
    for job in workflow.dag.jobs:
        workflow.dag.reason(job).updated_input_run.clear()
