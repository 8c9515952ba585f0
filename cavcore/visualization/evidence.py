"""What each kind of evidence lets a page or a figure claim. This module loads without NumPy."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

CAUSAL_EVIDENCE = ("paired", "transplanted")
PLAIN_EVIDENCE = ("unpaired", "first order")  # a plain difference between two sets
DIRECTED_VERDICTS = ("raises", "lowers")
SIGNED_VERDICTS = (*DIRECTED_VERDICTS, "associated")


def get_supported_verdict(verdict: str, evidence: str) -> str:
    """Return `verdict`, or "associated" where an older version gave a directed one to a gap."""
    return "associated" if verdict in DIRECTED_VERDICTS and evidence in PLAIN_EVIDENCE else verdict


def replace_unsupported_verdicts(findings: "pd.DataFrame") -> "pd.DataFrame":
    """Return the table `findings` with `get_supported_verdict` applied to each row."""
    if findings.empty:
        return findings
    verdicts = map(get_supported_verdict, findings.verdict, findings.evidence)
    return findings.assign(verdict=list(verdicts))
