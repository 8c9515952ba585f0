"""Train the study's model on its table."""

from pathlib import Path

import bootstrap  # noqa: F401
from cavcore.config.inputs import Setup
from cavcore.datasets.loading import open_training_table
from cavcore.io.provenance import Provenance
from cavcore.io.trained_model import write_trained_model
from cavcore.models.reference.training import train_model
from cavcore.workflow.job import run_as_job

with run_as_job(snakemake.log[0]):
    setup = Setup.model_validate_json(snakemake.params.job)
    model = train_model(open_training_table(setup), setup.model, setup.data_seed)
    write_trained_model(Path(snakemake.output.model), model, Provenance.from_settings(setup))
