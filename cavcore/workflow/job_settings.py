"""What each job is given as its param. A job sees nothing else of the config."""

from contextlib import AbstractContextManager
from pathlib import Path

from pydantic import JsonValue

from cavcore.config.base import FrozenModel
from cavcore.config.inputs import Download
from cavcore.config.options import Figures
from cavcore.pipeline.stages import AnyStage, ModelSession, run_stages
from cavcore.utils.digests import compute_digest
from cavcore.workflow.inspection import CheckedModel


class DownloadJob(FrozenModel):
    """The settings of the rule `download`."""

    name: str
    download: Download


class StageJob(FrozenModel):
    """Stages that run in one process. Those that need a model share one load of it."""

    stages: list[AnyStage]
    models: dict[str, CheckedModel] = {}

    def run(self, directory: Path, output_directory: Path | None = None) -> None:
        """Run the stages on the study in `directory`, by default writing there too."""
        from cavcore.pipeline.file_store import FileStore  # loads NumPy

        def open_session(name: str) -> AbstractContextManager[ModelSession]:
            from cavcore.workflow.model_session import open_checked_session  # not for fit jobs

            return open_checked_session(name, self.models[name], directory)

        run_stages(self.stages, FileStore(directory, output_directory), open_session)


class KeyedJob(FrozenModel):
    """Settings whose digest identifies the job's output."""

    software: str

    @property
    def key(self) -> str:
        """The digest of all fields."""
        return compute_digest(self)


class FigureJob(KeyedJob):
    """The settings of the two rules that draw."""

    figures: Figures
    table_keys: dict[str, str]  # for each analysis that is drawn

    def get_figure_key(self, analysis: str) -> str:
        """Return the key of one figure that shows a table of `analysis`."""
        return compute_digest(self.table_keys[analysis], self.figures.dpi, self.software)


class ExamplesJob(KeyedJob):
    """The settings of the rule `write_examples`."""

    study_name: str
    concepts: list[str]
    table_keys: dict[str, str]  # for each analysis that shows examples
    files: dict[str, list[str]]  # the partial results of those analyses, for each model


class ReportJob(KeyedJob):
    """The settings of the rule `write_report`."""

    study_name: str
    config: dict[str, JsonValue]
    figure_job: FigureJob
    examples_file: str | None
