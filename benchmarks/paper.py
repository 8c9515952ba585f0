"""Compare finished studies with the paper, and write the tables and figures of docs/paper.md.

Usage: paper.py RESULTS_DIRECTORY
"""

import sys
from pathlib import Path

import pandas as pd
from PIL import Image

from cavcore import load_results
from harness import ROOT, format_table, publish_table

METHODS = ("logistic", "hinge", "dom")
# The paper's (a, b) by quantity, study, method and layer, from its Figures 6 to 23.
PAPER_FITS = {
    "unit_cav_variance": {
        "images": [
            [(7.71, 0.0999), (5.58, 0.0643)],
            [(3.01, 0.488), (2.12, 0.538)],
            [(7.24, 0.0106), (4.13, 3.18e-8)],
        ],
        "adult": [
            [(4.65, 0.391), (7.42, 0.212)],
            [(2.36, 0.662), (6.04, 0.362)],
            [(7.31, 0.115), (7.24, 0.0317)],
        ],
        "imdb": [
            [(4.02, 0.121), (4.27, 0.0958)],
            [(2.69, 0.215), (3.02, 0.298)],
            [(2.42, 1.19e-7), (3.27, 3.24e-10)],
        ],
    },
    "score_variance": {
        "images": [
            [(0.0396, 0.00134), (0.0784, 5.83e-4)],
            [(0.0168, 0.00307), (0.0507, 0.00539)],
            [(0.0429, 3.29e-4), (0.0548, 1.5e-4)],
        ],
        "adult": [
            [(0.407, 0.0254), (1.4, 0.0139)],
            [(0.302, 0.049), (0.976, 0.0518)],
            [(1.06, 0.0209), (1.81, 3.05e-4)],
        ],
        "imdb": [
            [(0.295, 0.00654), (0.329, 0.0226)],
            [(0.372, 0.00391), (0.235, 0.0368)],
            [(0.16, 2.7e-4), (0.449, 1.59e-8)],
        ],
    },
}
OTHER_STUDIES = ("imdb_cnn", "efficientnet", "mobilenet", "vit")


def load_mean_fits(results_directory: Path, study: str, quantity: str) -> pd.DataFrame:
    """Return a, b and the slope by method and layer, averaged over the paper's concepts."""
    fits = load_results(results_directory / study).tables["curve_fits"]
    fits = fits[fits.quantity == quantity]
    if study == "adult":
        fits = fits[fits.concept.isin(["male", "female"])]
    return fits.groupby(["method", "layer"], sort=False)[["a", "b", "slope"]].mean()


def tabulate_comparison(results_directory: Path, quantity: str) -> str:
    """Return the table of the measured curve fits and the paper's, for `quantity`."""
    rows = []
    for study, paper_fits in PAPER_FITS[quantity].items():
        fits = load_mean_fits(results_directory, study, quantity)
        for method, layer_fits in zip(METHODS, paper_fits, strict=True):
            for (layer, fit), (a, b) in zip(fits.loc[method].iterrows(), layer_fits, strict=True):
                layer_name = str(layer).removeprefix("distilbert.transformer.")
                cells = f"{fit.a:.3g}", f"{a:.3g}", f"{fit.b:.2g}", f"{b:.2g}", f"{fit.slope:.2f}"
                rows.append([study, method, layer_name, *cells])
    headers = ["study", "method", "layer", "a", "paper's a", "b", "paper's b", "slope"]
    return format_table(headers, rows)


def tabulate_other_studies(results_directory: Path) -> str:
    """Return the table of curve fits for the networks that the paper gives no numbers for."""
    rows = []
    for study in OTHER_STUDIES:
        fits = load_mean_fits(results_directory, study, "unit_cav_variance")
        for layer in fits.loc["dom"].index:
            layer_fits = (fits.loc[method, layer] for method in METHODS)
            cells = (f"{fit.a:.2f}, {fit.b:.3f}, {fit.slope:.2f}" for fit in layer_fits)
            rows.append([study, layer, *cells])
    return format_table(["a, b, slope", "layer", *METHODS], rows)


def main(results_directory: Path) -> None:
    """Write the tables and figures."""
    for quantity in PAPER_FITS:
        publish_table(quantity, tabulate_comparison(results_directory, quantity))
    publish_table("other_networks", tabulate_other_studies(results_directory))
    for study in PAPER_FITS["unit_cav_variance"]:
        figure = Image.open(results_directory / study / "figures" / "cav_variance_unit.png")
        figure.convert("RGB").quantize(128).save(ROOT / "docs/figures" / f"{study}_variance.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
