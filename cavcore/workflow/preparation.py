"""Planning the jobs that precede a study's stages: training each model, and checking it."""

from functools import cached_property
from pathlib import Path

from cavcore.config.inputs import Setup
from cavcore.config.study import Study
from cavcore.extraction.metadata import LayerSize, ModelIdentity
from cavcore.pipeline.planning import list_model_modules
from cavcore.utils.digests import compute_digest
from cavcore.workflow.input_files import InputFiles
from cavcore.workflow.inspection import CheckJob, InspectedSet, Inspection, Inspections, ModelCheck
from cavcore.workflow.resources import ResourceEstimate, estimate_check
from cavcore.workflow.software import Software

_ASSUMED_EXAMPLE_COUNT = 100  # of a set that a dry run has not opened


def _predict_inspection(check: ModelCheck, changed_files: set[str]) -> Inspection:
    """Return what the check will find, as far as the previous one tells."""
    previous, layers, model_key = check.previous, None, ""
    known_sets = {
        key: inspected
        for key, inspected in (previous.sets if previous else {}).items()
        if changed_files.isdisjoint(inspected.linked_files)
    }
    if (
        previous
        and previous.config_digest == check.config_digest
        and changed_files.isdisjoint(previous.identity.files)
    ):
        model_key = previous.model_key
        layers = previous.layers if previous.configured_layers == check.setup.layers else None
    unknown_set = InspectedSet(example_count=_ASSUMED_EXAMPLE_COUNT)
    return Inspection(
        check_key=check.key,
        config_digest=check.config_digest,
        model_key=model_key,
        identity=ModelIdentity(),
        sets={key: known_sets.get(key, unknown_set) for key in check.set_keys},
        configured_layers=check.setup.layers,
        layers=layers
        or [
            LayerSize(name=str(s.name), layer=s, width=1, pooled_width=1)
            for s in check.setup.layers
        ],
    )


class Preparation:
    """The training and the check of a study's models. `previous` is the last check's result."""

    def __init__(
        self, study: Study, inputs: InputFiles, software: Software, previous: Inspections | None
    ) -> None:
        self._study, self._inputs, self._software = study, inputs, software
        self._previous = previous.models if previous else {}
        self.trainings: dict[str, Setup] = {}  # by their keys
        self.check = CheckJob(models={name: self._plan_check(name) for name in inputs.setups})

    def _plan_check(self, name: str) -> ModelCheck:
        setup, trained_files = self._inputs.setups[name], []
        model = self._study.models_by_name[name].replace(table=None)
        if table_key := self._inputs.training_keys.get(name):
            code = self._software.digest_script("train", "model")
            key = compute_digest(model, table_key, setup.data_seed, code)
            self.trainings[key] = setup.replace(sets=[], layers=[])
            trained_files.append(f"model/{key}/model.safetensors")
        config_digest = compute_digest(model, self._inputs.model_digests[name], trained_files)
        code = self._software.digest_script(
            "check", self._software.model_environment, *list_model_modules(setup)
        )
        settings = setup.layers, setup.classes, setup.target, setup.data_seed, setup.run.device
        # The model may have had another name in the last run.
        same_config = (old for old in self._previous.values() if old.config_digest == config_digest)
        return ModelCheck(
            key=compute_digest(config_digest, self._inputs.set_keys, settings, code),
            setup=setup,
            config_digest=config_digest,
            set_keys=self._inputs.set_keys,
            trained_files=trained_files,
            previous=next(same_config, self._previous.get(name)),
        )

    @property
    def trained_files(self) -> list[str]:
        """The files of the models that the study trains."""
        return sorted(
            {file for check in self.check.models.values() for file in check.trained_files}
        )

    @property
    def resources(self) -> ResourceEstimate:
        """Those of the check."""
        file_count = sum(fingerprint.files for fingerprint in self._inputs.fingerprints.values())
        return estimate_check(list(self._inputs.setups.values()), file_count)

    @property
    def has_untracked_inputs(self) -> bool:
        """Whether a model or a function can change while the files that the config names do not."""
        study = self._study
        return (
            any(concept.edit for concept in study.concepts.values())
            or any(examples.function for examples in study.classes.values())
            or any(m.source not in ("train", "activations") for m in study.models_by_name.values())
        )

    @cached_property
    def changed_files(self) -> dict[str, set[str]]:
        """For each model, the changed files among those that only its last check knows of."""
        return {
            name: set(
                self._inputs.cache.find_changed(check.previous.files if check.previous else {})
            )
            for name, check in self.check.models.items()
        }

    def _get_valid_inspection(self, name: str) -> Inspection | None:
        check, changed = self.check.models[name], self.changed_files[name]
        if check.previous is None or check.previous.check_key != check.key:
            return None
        # Beside copied tables, these files are missing like the other inputs.
        is_copy = self._inputs.missing_errors and not any(Path(file).exists() for file in changed)
        return check.previous if is_copy or not changed else None

    @property
    def is_checked(self) -> bool:
        """Whether the last check was of this study, and no file that it read has changed."""
        names = self.check.models.keys()
        return self._previous.keys() == names and all(map(self._get_valid_inspection, names))

    def predict_inspections(self) -> Inspections:
        """Return what the check will find, as far as a dry run can know."""
        return Inspections(
            models={
                name: self._get_valid_inspection(name)
                or _predict_inspection(check, self.changed_files[name])
                for name, check in self.check.models.items()
            }
        )
