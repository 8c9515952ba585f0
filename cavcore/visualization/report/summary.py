"""The findings as plain text.

The workflow prints them at the end of a run, so this module must load without NumPy and pandas.
"""

from collections.abc import Sequence
from pathlib import Path

from cavcore.visualization.report.notes import list_notes
from cavcore.visualization.report.rows import Finding, read_findings
from cavcore.visualization.report.sentences import describe_finding, format_units

NO_FINDINGS_MESSAGE = (
    "These results have no findings. Run the study's target `findings` for them. Any verdict that "
    "cavcore 0.1 gave is of a test against random sets, which can be wrong about the model."
)


def summarize_findings(
    study_name: str, findings: Sequence[Finding], max_line_count: int
) -> list[str]:
    """Return a heading and a line of plain text for each of the first `max_line_count` findings.

    The notes are included only if all findings and notes together fit in `max_line_count` lines.
    """
    if not findings:
        return [NO_FINDINGS_MESSAGE]
    shown = findings[:max_line_count]
    note_lists = list_notes(shown)
    include_notes = len(findings) + sum(map(len, note_lists)) <= max_line_count
    units = format_units(finding.units for finding in findings)
    lines = [f"Findings of {study_name}, in {units}, with 95% intervals:"]
    for finding, notes in zip(shown, note_lists, strict=True):
        model_prefix = f"[{finding.model}] " if finding.model else ""
        lines.append(f"  {model_prefix}{finding.concept} {describe_finding(finding)}")
        if include_notes:
            lines += [f"    {note}" for note in notes]
    if omitted_count := len(findings) - len(shown):
        lines.append(f"  The table `findings` has {omitted_count:,} more.")
    # Names come from the user, and must not send control sequences to the terminal.
    return ["".join(char if char.isprintable() else " " for char in line) for line in lines]


def summarize_findings_file(study_name: str, findings_csv: Path, max_line_count: int) -> list[str]:
    """Return `summarize_findings` of a study's tables/findings.csv."""
    return summarize_findings(study_name, read_findings(findings_csv), max_line_count)
