"""The HTML report of a study, and its summaries for a notebook and a terminal."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pandas as pd
import yaml

from cavcore.analyses.registry import ANALYSIS_BY_TABLE, REPORTED_ANALYSES
from cavcore.io.records import AnalysisRecord
from cavcore.visualization.evidence import replace_unsupported_verdicts
from cavcore.visualization.report import caveats, heatmaps
from cavcore.visualization.report.downloads import embed_tables
from cavcore.visualization.report.images import PageImage, embed_images
from cavcore.visualization.report.layers import add_carrying_layers
from cavcore.visualization.report.models import describe_models
from cavcore.visualization.report.overview import build_overview, convert_rows, iter_digest_rows
from cavcore.visualization.report.rendering import TEMPLATE_DIRECTORY, render_template
from cavcore.visualization.report.rows import Finding
from cavcore.visualization.report.summary import NO_FINDINGS_MESSAGE, summarize_findings
from cavcore.visualization.report.tables import build_html_tables

_MAX_SENTENCE_COUNT = 20
_MAX_SENTENCE_COUNT_WITH_DIGEST = 10
_MAX_FINDING_COUNT_WITHOUT_DIGEST = 8  # of several classes; more sentences exceed one screen
_MAX_WARNING_COUNT = 5
_MAX_SUMMARY_LINE_COUNT = 40
_MAX_CONFIG_LENGTH = 200_000


@dataclass(frozen=True)
class Report:
    """Renders the results of whichever analyses a study has."""

    name: str
    tables: Mapping[str, pd.DataFrame]
    records: Mapping[str, AnalysisRecord]  # by the name of the analysis
    config: Mapping[str, Any]

    def _get_table(self, name: str) -> pd.DataFrame:
        return self.tables.get(name, pd.DataFrame())

    def _prepare_findings(self) -> pd.DataFrame:
        findings = replace_unsupported_verdicts(self._get_table("findings"))
        return add_carrying_layers(findings.reset_index(drop=True), self._get_table("effects"))

    def format_summary(self) -> str:
        """Return the findings as plain text."""
        findings = convert_rows(self._get_table("findings"), Finding)
        return "\n".join(summarize_findings(self.name, findings, _MAX_SUMMARY_LINE_COUNT))

    def render_summary(self) -> str:
        """Return the findings as an HTML fragment for a notebook."""
        differences = self._get_table("model_differences")
        overview = build_overview(self._prepare_findings(), differences, _MAX_SENTENCE_COUNT)
        return render_template(
            "summary.html.jinja", overview=overview, no_findings_message=NO_FINDINGS_MESSAGE
        )

    def render_page(
        self,
        images: Sequence[PageImage],
        dpi: int,
        examples_file: str | None,
        has_table_files: bool = False,
    ) -> str:
        """Return the report as a self-contained HTML page.

        `images` were rendered at `dpi`. `examples_file` is the name of the examples page in the
        report's directory, or None if there is none. The page links to the files under tables/ if
        `has_table_files`, and otherwise embeds them.
        """
        names = (name for name in self.tables if ANALYSIS_BY_TABLE[name] in REPORTED_ANALYSES)
        tables = defaultdict(pd.DataFrame, {name: self.tables[name] for name in names})
        tables["findings"] = findings = self._prepare_findings()
        examples, html_tables = tables["examples"], build_html_tables(tables)
        class_count = findings["class"].nunique() if len(findings) else 0
        has_digest = class_count > 1 and len(findings) > _MAX_FINDING_COUNT_WITHOUT_DIGEST
        has_heatmap = class_count > 1 and len(findings) > _MAX_SENTENCE_COUNT
        max_count = _MAX_SENTENCE_COUNT_WITH_DIGEST if has_heatmap else _MAX_SENTENCE_COUNT
        unencoded = caveats.find_unencoded_concepts(tables["scores"])
        example_warnings = dict.fromkeys(caveats.iter_example_warnings(examples))
        overlap_warnings = caveats.iter_overlap_warnings(tables["overlap"])
        record = self.records.get("scores") or next(iter(self.records.values()))
        config = dict(self.config or record.provenance.settings)
        text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True, default_flow_style=None)
        script = (TEMPLATE_DIRECTORY / "tables.js").read_text(encoding="utf-8")
        if has_table_files:
            csv_urls = {name: f"tables/{name}.csv" for name in html_tables}
        else:
            csv_urls = embed_tables({name: self.tables[name] for name in html_tables})
        return render_template(
            "report.html.jinja",
            study_name=self.name,
            models=describe_models(self.config),
            layer_names=tables["effects"].get("layer", pd.Series()).unique().tolist(),
            evidence_kinds=findings.get("evidence", pd.Series()).unique().tolist(),
            methods=tables["scores"].get("method", pd.Series()).unique().tolist(),
            overview=build_overview(findings, tables["model_differences"], max_count, unencoded),
            digest=list(iter_digest_rows(findings)) if has_digest else [],
            class_count=class_count,
            no_findings_message=NO_FINDINGS_MESSAGE,
            example_warnings=list(islice(example_warnings, _MAX_WARNING_COUNT)),
            overlap_warnings=list(islice(overlap_warnings, _MAX_WARNING_COUNT)),
            effect_heatmaps=list(heatmaps.iter_effect_heatmaps(findings)) if has_heatmap else [],
            overlap_heatmaps=list(heatmaps.iter_overlap_heatmaps(tables["overlap"])),
            html_tables=html_tables,
            csv_urls=csv_urls,
            images=embed_images(images, dpi),
            negatives=caveats.find_fewest_negatives(examples),
            draw_sizes=tables["cav_variance"].get("n_random", pd.Series()).unique().tolist(),
            splits=caveats.summarize_splits(tables["multi_run"]),
            example_sets=list(examples.itertuples()),
            examples_file=examples_file,
            record=record,
            settings=record.provenance.settings,
            config_yaml=text[:_MAX_CONFIG_LENGTH],
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
