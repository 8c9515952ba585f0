"""Figures show the numbers of their tables."""

import pandas as pd
import pytest

from cavcore.visualization.figures.pages import get_page, list_default_pages
from cavcore.visualization.figures.registry import FIGURES, parse_page_name


def read_intervals(axes):
    """Return [low, high, estimate] for each concept on the y-axis."""
    names, intervals = [label.get_text() for label in axes.get_yticklabels()], {}
    for line in axes.lines:
        if len(set(line.get_ydata())) == 1 and line.get_marker() != "|":
            intervals.setdefault(names[int(line.get_ydata()[0])], []).extend(line.get_xdata())
    return intervals


@pytest.mark.parametrize(
    ("figure", "value"), [("findings", "effect"), ("effects", "effect"), ("scores", "tcav")]
)
def test_markers_and_intervals_match_the_table(large_results, figure, value):
    axes = large_results.plot(figure).axes[0]
    rows = (
        large_results.tables[figure]
        .set_index(["class", "concept"])
        .loc[axes.get_ylabel().split("\n")[-1]]
    )
    intervals = read_intervals(axes)
    assert len(intervals) == 20
    for concept, xs in intervals.items():
        expected = rows.loc[concept, [f"{value}_low", f"{value}_high", value]]
        assert xs == pytest.approx(list(expected), nan_ok=True)


def test_every_row_is_on_exactly_one_page(large_results):
    tables = {name: large_results.tables[name] for name in ("findings", "effects", "scores")}
    pages = list_default_pages(tables)
    for name, table in tables.items():
        rows = [row for page in pages if page.figure == name for row in page.row_indices]
        assert sorted(rows) == list(range(len(table)))
    assert all(parse_page_name(page.name) == (page.figure, page.number) for page in pages)
    assert {page.figure for page in pages} == {
        name for name, spec in FIGURES.items() if spec.table in tables
    }


def test_only_the_first_pages_are_drawn_by_default(large_results):
    layers = [large_results.tables["scores"].assign(layer=str(k)) for k in range(5)]
    tables = {"scores": pd.concat(layers)}
    assert [page.number for page in list_default_pages(tables)] == [1, 2, 3, 4]
    assert get_page("scores", 16, tables).draw().axes[-1].get_ylabel() == "4\nclass 5"


def test_models_get_adjacent_panels_with_a_shared_x_axis(large_results):
    rows = large_results.tables["findings"].query("`class` == 'class 0'").head(3)
    findings = pd.concat([rows.assign(model="old"), rows.assign(model="new", effect=0.0)])
    left, right = get_page("findings", 1, {"findings": findings}).draw().axes
    assert (left.get_title("left").strip(), right.get_title("left").strip()) == ("old", "new")
    assert left.get_xlim() == right.get_xlim()
    assert [line.get_xdata()[0] for line in right.lines[2::2]] == [0, 0, 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("nonzero_size", [10, 20, 50, 300])
def test_a_curve_with_one_point_keeps_the_axis_of_all_sizes(nonzero_size):
    rows = pd.DataFrame({"n_random": [10, 20, 50, 300], "fits": 9, "degenerate_fits": 0})
    rows = rows.assign(layer="l", concept="c", method="dom", variance_sd=0.001)
    rows["variance"] = (rows.n_random == nonzero_size) * 0.01
    (axes,) = get_page("score_variance", 1, {"score_variance": rows}).draw().axes
    low, high = axes.get_xlim()
    assert 5 < low < 10 and 300 < high < 600


def test_a_scores_marker_follows_its_own_interval(large_results):
    scores = large_results.tables["scores"].query("`class` == 'class 0'").head(2)
    scores = scores.assign(tcav=[0.1, 0.52], tcav_low=[0.05, 0.4], tcav_high=[0.2, 0.6])
    figure = get_page("scores", 1, {"scores": scores.assign(significant=True, direction=1)}).draw()
    legend = figure.legends[0]
    labels = {
        line.get_markerfacecolor(): text.get_text()
        for line, text in zip(legend.legend_handles, legend.texts, strict=True)
    }
    markers = [line for line in figure.axes[0].lines if line.get_marker() != "None"]
    assert [labels[line.get_markerfacecolor()] for line in markers] == [
        "interval excludes 0.5",
        "interval includes 0.5",
    ]


@pytest.mark.parametrize("figure", ["multi_run_bias", "multi_run_cost"])
def test_a_method_without_values_gets_no_panel(figure):
    rows = pd.DataFrame({"sets": [1, 2], "rows_fitted": [10, 20], "fits": 9, "degenerate_fits": 0})
    rows = rows.assign(layer="l", concept="c", n_random=[8, 4], variance=0.1)
    dom = rows.assign(method="dom", bias=0.1, squared_error=0.2)
    hinge = rows.assign(method="hinge", bias=float("nan"), squared_error=float("nan"))
    (axes,) = get_page(figure, 1, {"multi_run": pd.concat([hinge, dom])}).draw().axes
    assert axes.get_title("left").strip() == "dom"
    assert [page.figure for page in list_default_pages({"multi_run": hinge})] == [
        "multi_run_variance"
    ]
