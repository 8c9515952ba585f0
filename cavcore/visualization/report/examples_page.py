"""The page that shows the user's examples of each concept, and the pairs made from them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, product
from operator import attrgetter
from typing import NamedTuple
from urllib.parse import quote

import pandas as pd

from cavcore.analyses.galleries import MIN_RANKING_AUC, GalleryExample, MovedPair, PairPreview
from cavcore.utils.tables import PartialResult, RecordT
from cavcore.visualization.report.rendering import render_template

_GENERATOR_TAG = '<meta name="generator" content="cavcore examples">'
_HEADER_BYTES = 1000
_MAX_PAGE_BYTES = 18_000_000
_MAX_RANKED_CLASS_COUNT, _MAX_RANKED_EXAMPLE_COUNT = 3, 5

_Key = tuple[str, str]  # the concept, and the model or ""


class _Section(NamedTuple):
    """What the page shows of one concept in one model."""

    groups: list[list[GalleryExample]]
    made_pairs: list[list[PairPreview]]  # the sides of each pair
    moved_pairs: list[list[MovedPair]]
    rankings: dict[str, list[tuple[str, float]]]  # examples and their effects, for a few classes


def is_examples_page(content: bytes) -> bool:
    """Return whether `content` is a page that `render_examples_page` produced."""
    return _GENERATOR_TAG.encode() in content[:_HEADER_BYTES]


def replace_report_link(page: str, report: str) -> str:
    """Return `page` with its link pointing to the file name `report`."""
    return page.replace('<a href="report.html">', f'<a href="{quote(report, safe="")}">', 1)


def _index_records(result: PartialResult, record_class: type[RecordT]) -> dict[_Key, list[RecordT]]:
    records = defaultdict(list)
    for record in result.get_records(record_class):
        records[record.concept or "", record.model or ""].append(record)
    return records


def _group_records(records: Iterable[RecordT], *fields: str) -> list[list[RecordT]]:
    return [list(group) for _, group in groupby(records, attrgetter(*fields))]


def _select_rankings(effects: pd.DataFrame) -> dict[str, list[tuple[str, float]]]:
    """Return the first rows of the classes that change most, from one concept's `effects`."""
    magnitudes = effects.effect.abs().groupby(effects["class"], sort=False).sum()
    rankings = {}
    for name in magnitudes[magnitudes > 0].nlargest(_MAX_RANKED_CLASS_COUNT).index:
        rows = effects[effects["class"] == name].head(_MAX_RANKED_EXAMPLE_COUNT)
        rankings[name] = list(zip(rows.example, rows.effect, strict=True))
    return rankings


def _iter_sections(
    result: PartialResult, effects: pd.DataFrame, keys: Iterable[_Key]
) -> Iterator[_Section]:
    galleries = _index_records(result, GalleryExample)
    made, moved = _index_records(result, PairPreview), _index_records(result, MovedPair)
    indices = effects.assign(model=effects.get("model", "")).groupby(["concept", "model"]).indices
    for key in filter(galleries.__contains__, keys):
        yield _Section(
            _group_records(galleries[key], "kind", "set_role", "set_name"),
            _group_records(made[key], "pair"),
            _group_records(moved[key], "pair"),
            _select_rankings(effects.iloc[indices[key]]) if key in indices else {},
        )


def render_examples_page(
    study_name: str,
    parts: Mapping[str, Sequence[PartialResult]],
    example_effects: pd.DataFrame,
    concepts: Sequence[str],
) -> str:
    """Render each model's partial results of `EXAMPLE_ANALYSES`, as far as they fit."""
    shown = GalleryExample, PairPreview, MovedPair
    result = PartialResult.from_models(
        {model: [part.select_tables(*shown) for part in parts[model]] for model in parts}
    )
    keys = list(product(concepts, parts))
    samples, sections, size = [], [], 0
    for number, section in enumerate(_iter_sections(result, example_effects, keys), 1):
        html = render_template(
            "example_section.html.jinja",
            **section._asdict(),
            number=number,
            min_auc=MIN_RANKING_AUC,
        )
        if (size := size + len(html.encode())) >= _MAX_PAGE_BYTES:
            break
        samples.append(section.groups[0][0])
        sections.append(html)
    return render_template(
        "examples.html.jinja",
        study_name=study_name,
        samples=samples,
        sections=sections,
        is_truncated=len(sections) < len(keys),
        generator_tag=_GENERATOR_TAG,
    )
