"""Running several stages in one job."""

from pathlib import Path
from unittest.mock import Mock

from cavcore.pipeline.stages import Measure
from cavcore.utils.files import write_json_model
from cavcore.workflow import model_session
from cavcore.workflow.inspection import INSPECTION_FILE, CheckJob
from cavcore.workflow.job_settings import StageJob
from cavcore.workflow.model_check import check_models
from studies import plan_study, write_user_model_study


def test_consecutive_stages_share_one_load_of_the_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config, directory = write_user_model_study(), Path("results/s")
    inspections = check_models(CheckJob(models={"": plan_study(config).check}), directory)
    write_json_model(directory / INSPECTION_FILE, inspections)
    plan = plan_study(config, inspections.models[""]).make_plan()
    planned = (stage for job in plan.jobs.values() for stage in job.stages)
    measurements = {stage.analysis: stage for stage in planned if isinstance(stage, Measure)}
    stages = [*plan.extractions.values(), measurements["findings"], measurements["strongest"]]
    open_source = Mock(wraps=model_session.open_source)
    monkeypatch.setattr(model_session, "open_source", open_source)
    StageJob(stages=stages, models=plan.models).run(directory)
    assert open_source.call_count == 1
    expected = {directory / file for stage in stages for file in stage.outputs}
    assert len(expected) == 3 + 2  # a shard for each set, and a partial result for each analysis
    assert set(directory.rglob("*.h5")) == expected
