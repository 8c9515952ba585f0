"""Which results in a study's directory are current, and withdrawing the others."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from cavcore.analyses.registry import ANALYSES
from cavcore.io.checksums import Integrity
from cavcore.io.records import AnalysisRecord, read_record
from cavcore.pipeline.stages import get_record_file, list_analysis_files
from cavcore.workflow.publishing import REPORT_FILE, Publisher


class ResultFiles:
    """The tables, figures, pages and CAV files under `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory, self.publisher = directory, Publisher(directory)
        self.records = self.read_records()  # of the analyses whose tables may still be current

    def has_files(self, files: Iterable[str]) -> bool:
        """Return whether all of `files` exist."""
        return all((self._directory / file).exists() for file in files)

    def read_records(self) -> dict[str, AnalysisRecord]:
        """Read the record of each analysis that has an unmodified one."""
        files = {name: get_record_file(name) for name in ANALYSES}
        return {
            name: read_record(self._directory / file)
            for name, file in files.items()
            if self.has_files([file])
            and self.publisher.verifier.verify(file) is not Integrity.MODIFIED
        }

    def find_modified(self) -> list[str]:
        """Return the results that are not what cavcore wrote, and distrust their records."""
        verifier, stamped = self.publisher.verifier, self.publisher.list_stamped()
        table_files = [file for name in ANALYSES for file in list_analysis_files(name)]
        cav_files = {file for record in self.records.values() for file in record.cav_sources}
        modified = verifier.find_modified([*table_files, *stamped])
        modified += verifier.find_damaged(sorted(cav_files - set(stamped)))
        for name in ANALYSES:
            if not set(list_analysis_files(name)).isdisjoint(modified):
                self.records.pop(name, None)
        return modified

    def withdraw_modified(self, modified: list[str]) -> None:
        """Back up `modified` under outdated/, and withdraw the other tables of their analyses."""
        for name in ANALYSES:
            if not set(list_analysis_files(name)).isdisjoint(modified):
                self.publisher.withdraw(list_analysis_files(name))
        self.publisher.back_up_unless_intact(modified)

    def withdraw_outdated(self, keys: Mapping[str, str], last_run_keys: Mapping[str, str]) -> None:
        """Withdraw every result that does not have its key in `keys`.

        Both mappings are by analysis, or for a CAV file by its path.
        """
        self.publisher.withdraw_outdated(keys)
        for name in ANALYSES:
            record, files = self.records.get(name), list_analysis_files(name)
            if record and record.key == keys.get(name):
                continue
            if record and record.key != last_run_keys.get(name, record.key):
                # Valid tables that the last run did not write were copied here by the user.
                for file in filter(lambda file: self.has_files([file]), files):
                    self.publisher.back_up(file)
            self.records.pop(name, None)
            self.publisher.withdraw(files)

    def discard_replaced(self) -> None:
        """Delete the withdrawn results that have been made again, or that the report outlives."""
        replaced = [file for name in self.read_records() for file in list_analysis_files(name)]
        is_complete = self.has_files([REPORT_FILE])
        replaced += [f for f in self.publisher.list_stamped() if is_complete or self.has_files([f])]
        self.publisher.discard_withdrawn(replaced)
