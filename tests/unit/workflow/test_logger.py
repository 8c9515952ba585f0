"""The logger plugin of `cavcore run`."""

import logging

from cavcore.workflow.logger import LogHandler
from cavcore.workflow.run_summary import RUN_STARTED


def emit_in_real_run(capsys, *records):
    handler = LogHandler(common_settings=None, settings=None)
    for fields in ({"msg": "started", "cavcore": RUN_STARTED}, *records):
        handler.handle(logging.makeLogRecord({"levelno": logging.INFO} | fields))
    return capsys.readouterr().out.splitlines()[1:]


def test_a_warning_of_the_executor_is_shown_at_once(capsys):
    info = {"msg": "Job 3 has been submitted"}
    warning = {"msg": "A Job preemption occured", "levelno": logging.WARNING}
    assert emit_in_real_run(capsys, info, warning) == ["A Job preemption occured"]


def test_a_stage_is_shown_once_and_again_for_a_retry(capsys):
    jobs = [{"event": "job_info", "rule_name": "fit_scores", "jobid": jobid} for jobid in (1, 2, 1)]
    titles = [line.split(maxsplit=1)[1] for line in emit_in_real_run(capsys, *jobs)]
    assert titles == ["Fitting CAVs", "Fitting CAVs (trying a failed job again)"]
