"""The results of a study, from `run_study` or from the workflow's output directory."""

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from cavcore.analyses.registry import ANALYSES, ANALYSIS_BY_TABLE
from cavcore.config.options import Figures
from cavcore.io.integrity import Verifier
from cavcore.io.records import AnalysisRecord, read_record
from cavcore.io.tables import read_tables
from cavcore.utils.errors import InputError, check_integers, parse_path, suggest_choices
from cavcore.utils.files import wrap_os_errors, write_atomically, write_text
from cavcore.visualization.report.examples_page import is_examples_page, replace_report_link
from cavcore.visualization.report.images import PageImage
from cavcore.visualization.report.report_page import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from cavcore.api.interventions import LayerShifts, ModelEditor, ModelShifts
    from cavcore.utils.arrays import Array

Frames = dict[str, pd.DataFrame]
_PER_ANALYSIS_SETTINGS = {"level", "permutations"}  # these may differ within one run of a study


class MissingTableError(InputError, KeyError):
    """The results do not have the requested table."""

    __str__ = InputError.__str__  # KeyError's would put the message in quotes


class LazyTables(Mapping[str, pd.DataFrame]):
    """Tables by name. An analysis's tables are built on the first access to one of them.

    `builders` maps each analysis's name to the function that returns its tables.
    """

    def __init__(self, builders: Mapping[str, Callable[[], Frames]]) -> None:
        self._builders = {
            table: build for name, build in builders.items() for table in ANALYSES[name].tables
        }
        self._cache: Frames = {}

    def __getitem__(self, name: str) -> pd.DataFrame:
        name = str(name)
        if name not in self._builders:
            if analysis := ANALYSIS_BY_TABLE.get(name):
                raise MissingTableError(
                    f"The study has no current table {name!r}. Run its target {analysis!r}."
                )
            hint = suggest_choices(name, self._builders)
            raise MissingTableError(f"There is no table {name!r}. {hint}")
        if name not in self._cache:
            self._cache |= self._builders[name]()
        return self._cache[name]

    def __contains__(self, name: object) -> bool:
        return name in self._builders

    def __iter__(self) -> Iterator[str]:
        return iter(self._builders)

    def __len__(self) -> int:
        return len(self._builders)

    def __repr__(self) -> str:
        return f"<tables {', '.join(self)}>"


class Results:
    """The tables, figures and report of a study, and interventions with its concepts.

    Get one from `run_study` or `load_results`; the constructor is internal. Printing it, or
    displaying it in a notebook, shows the findings.

    Attributes
    ----------
    name : str
        The study's name.
    tables : Mapping[str, pandas.DataFrame]
        The tables, under the names of the workflow's files, such as "findings". The results of
        `run_study` compute most of them on first access. An unknown name raises an error that is
        both an `InputError` and a `KeyError`.

    Examples
    --------
    >>> results = cavcore.load_results("results/zebra")
    >>> findings = results.tables["findings"]
    >>> figure = results.plot("effects")
    >>> with results.erase(model, "striped", "layer3"):
    ...     logits = model(zebras)
    """

    def __init__(
        self,
        report: Report,
        shifts: "Callable[[], Mapping[str, ModelShifts]]",
        examples: Callable[[str], str | None],
        preprocess: Mapping[str, Callable[[Any], Any] | None] | None = None,
    ) -> None:
        self.name, self.tables, self._report = report.name, report.tables, report
        self._load_shifts = shifts  # returns them by model name
        self._render_examples = examples  # takes the report's file name; returns HTML or None
        self._preprocess = preprocess or {}  # by model name

    def plot(self, figure: str | None = None, page: int = 1) -> "Figure":
        """Draw one page of a figure.

        Parameters
        ----------
        figure : str, optional
            The stem of the figure's file in the workflow's output, such as "effects". The default
            is "findings", or "scores" if the study has no findings.
        page : int, default=1
            The page number, counted from 1. The figures of a large study have several pages.

        Returns
        -------
        matplotlib.figure.Figure
            A new figure. It is not registered with pyplot.

        Raises
        ------
        InputError
            If the figure or the page does not exist, or if its table is missing or empty.
        """
        from cavcore.visualization.figures.pages import get_page  # loads matplotlib

        check_integers(1, page=page)
        if figure is None:
            figure = "findings" if "findings" in self.tables else "scores"
        return get_page(str(figure), page, self.tables).draw()

    def report(self, path: str | Path = "report.html", examples: bool = True) -> Path:
        """Write the report as one self-contained HTML page.

        Parameters
        ----------
        path : str or Path, default="report.html"
            The file to write. Missing directories are created, and an existing file is replaced.
        examples : bool, default=True
            Whether to write the page of examples into the same directory, if the study has one.
            It is named ``examples.html`` beside ``report.html``, and otherwise
            ``<stem>.examples.html``. For the results of `run_study`, this runs the model again.

        Returns
        -------
        Path
            The path of the report.

        Raises
        ------
        InputError
            If `path` cannot be written, if the page of examples would replace a file that cavcore
            did not write, or if that page needs a model or examples that have changed.
        """
        path = parse_path("path", path)
        dpi = Figures.model_validate(self._report.config.get("figures")).dpi
        try:
            with write_atomically(path) as temporary_path:
                temporary_path.touch()  # an invalid path then fails before the slow steps
                examples_link = self._write_examples(path) if examples else None
                html = self._report.render_page(self._draw_images(dpi), dpi, examples_link)
                temporary_path.write_text(html, encoding="utf-8")
        except OSError as error:
            raise InputError(f"{path} cannot be written: {error.strerror}.") from error
        return path

    def _draw_images(self, dpi: int) -> list[PageImage]:
        from cavcore.visualization.figures.pages import list_default_pages  # loads matplotlib

        images = []
        for page in list_default_pages(self.tables):
            png = io.BytesIO()
            page.draw().savefig(png, format="png", dpi=dpi)
            images.append(PageImage(**page.metadata, png=png.getvalue()))
        return images

    def _write_examples(self, report: Path) -> str | None:
        """Write the page of examples beside `report`, if there is one, and return its file name."""
        name = "examples.html" if report.name == "report.html" else f"{report.stem}.examples.html"
        path = report.with_name(name)
        if path.exists() and not is_examples_page(path.read_bytes()):
            raise InputError(
                f"{path} was not written by cavcore, and would be overwritten. Pass another path, "
                "or examples=False."
            )
        html = self._render_examples(report.name)
        if html is None:
            return None
        write_text(path, html)
        return name

    def _make_editor(self, net: Any, model: str | None) -> "ModelEditor":
        from cavcore.api.interventions import ModelEditor  # slow to import; tables do not need it

        config = self._report.config
        return ModelEditor(net, model, self._load_shifts(), config, self._preprocess, self.tables)

    def steer(
        self,
        net: Any,
        concept: str,
        layer: Any,
        strength: float = 1.0,
        *,
        positions: str = "pooled",
        model: str | None = None,
    ) -> AbstractContextManager[Any]:
        """Return a context manager that adds a concept's shift to a layer's output.

        The shift is the mean difference between the concept's examples and its negatives. It is
        added in every forward pass inside the ``with`` block, in every thread, but not at padding.

        Parameters
        ----------
        net : torch.nn.Module
            The model to edit. It need not be the studied model, but must have a layer of the same
            name and shape.
        concept : str
            The concept's name in the study.
        layer : str, int or torch.nn.Module
            The layer's name in the tables, its index among the children of `net`, or the layer.
        strength : float, default=1.0
            The multiple of the shift to add. It may be negative.
        positions : {"pooled", "all"}, default="pooled"
            Whether to add the shift at the positions that the study pooled, or at all of them.
        model : str, optional
            The model whose shift is used. A study of several models requires it.

        Returns
        -------
        context manager
            It yields `net`, and removes the edit on exit.

        Raises
        ------
        InputError
            If an argument is invalid, or if the study has no such concept, layer or model; most
            checks run on entering the block. Also if a pass inside the block skips the layer, or
            if `net` is saved there.

        Notes
        -----
        Gradients flow through the edit. With gradient checkpointing, call ``backward()`` inside
        the block. Blocks can be nested within one thread. Inside a block, all compiled code of
        the process runs eagerly.

        Examples
        --------
        >>> with results.steer(model, "striped", "layer3", strength=2.0):
        ...     logits = model(zebras)
        """
        return self._make_editor(net, model).steer(str(concept), layer, strength, positions)

    def erase(
        self, net: Any, concept: str, layer: Any, *, model: str | None = None
    ) -> AbstractContextManager[Any]:
        """Return a context manager that projects a concept out of a layer's output.

        The projection is least-squares concept erasure. It is applied in every forward pass inside
        the ``with`` block, under the same rules as for `steer`.

        Parameters
        ----------
        net : torch.nn.Module
            The model to edit. It need not be the studied model, but must have a layer of the same
            name and shape.
        concept : str
            The concept's name in the study.
        layer : str, int or torch.nn.Module, or a list of them
            The layers to edit, each as for `steer`.
        model : str, optional
            The model whose eraser is used. A study of several models requires it.

        Returns
        -------
        context manager
            It yields `net`, and removes the edit on exit.

        Raises
        ------
        InputError
            For the reasons that `steer` lists, or if every layer is pooled and has no eraser that
            removes enough of the concept's effect.

        Notes
        -----
        At a pooled layer, the results of `run_study` first measure up to three erasers on the
        study's examples, which must not have changed. The first that leaves at most a fifth of the
        effect is used, or else the best if sampling error explains its residual. The results of
        `load_results` have no examples, so they check the stored eraser against the tables.

        Examples
        --------
        >>> with results.erase(model, "striped", ["layer2", "layer3"]):
        ...     logits = model(zebras)
        """
        return self._make_editor(net, model).erase(str(concept), layer)

    def locate(
        self,
        net: Any,
        concept: str,
        layer: Any,
        inputs: Any,
        *,
        preprocess: Callable[[Any], Any] | None = None,
        model: str | None = None,
    ) -> "Array":
        """Return a concept's strength at each position of a layer, for each input.

        Parameters
        ----------
        net : torch.nn.Module or keras.Model
            The model to run. It must have a layer of the same name and channel count as the
            studied model.
        concept : str
            The concept's name in the study.
        layer : str, int or layer
            The layer's name in the tables, its index among the children of `net`, or the layer.
        inputs : array, tensor, dict, tuple, list, DataFrame, Dataset or DataLoader
            The examples, in any form that `run_study` accepts for a set, except a path.
        preprocess : callable, optional
            A function from one example to the model's input, or a Hugging Face tokenizer. Images,
            texts and DataFrames need it, unless `run_study` was given one.
        model : str, optional
            The model whose concept is used. A study of several models requires it.

        Returns
        -------
        ndarray of shape (examples, *positions)
            The strengths in float32. Their mean is 0 for the negatives and 1 for the concept's
            examples. A transformer's positions include its special tokens, and shorter texts are
            padded with zeros.

        Raises
        ------
        InputError
            If the study has no such concept, layer or model, if the layer has no positions, or if
            `net` cannot run on `inputs`.

        Examples
        --------
        >>> maps = results.locate(model, "striped", "layer3", zebras)  # (examples, height, width)
        """
        return self._make_editor(net, model).locate(str(concept), layer, inputs, preprocess)

    def __repr__(self) -> str:
        return self._report.format_summary()

    def _repr_html_(self) -> str:
        return self._report.render_summary()


def _are_consistent(first: AnalysisRecord, second: AnalysisRecord) -> bool:
    """Return whether two analyses had the same inputs, and equal values of common settings."""
    if (first.inputs, first.setup, first.model) != (second.inputs, second.setup, second.model):
        return False
    first_settings, second_settings = first.provenance.settings, second.provenance.settings
    common_keys = (first_settings.keys() & second_settings.keys()) - _PER_ANALYSIS_SETTINGS
    return all(first_settings[key] == second_settings[key] for key in common_keys)


def _read_stored_shifts(directory: Path, record: AnalysisRecord) -> "Mapping[str, ModelShifts]":
    from cavcore.io.cavs import load_shifts  # slow to import; tables do not need it

    by_model: dict[str, dict[str, LayerShifts]] = {}
    for shifts in load_shifts(directory, record):
        by_model.setdefault(shifts.model, {})[shifts.layer] = shifts
    if not by_model:
        raise InputError(f"{directory / 'cavs'} holds no shifts. Run the study's target `cavs`.")
    return by_model


def _read_stored_examples(directory: Path, report_name: str) -> str | None:
    path = directory / "examples.html"
    Verifier(directory).check_unmodified([path.name])
    if not path.is_file():
        return None
    return replace_report_link(path.read_text(encoding="utf-8"), report_name)


def load_results(directory: str | Path) -> Results:
    """Open the results of a study that the workflow has run.

    The tables are read at once. `Results.steer`, `Results.erase` and `Results.locate` read
    ``cavs/`` when they are called, and `Results.report` reads ``examples.html``.

    Parameters
    ----------
    directory : str or Path
        The study's output directory, ``results/<name>``. It must contain ``tables/``.

    Returns
    -------
    Results
        The results, with the tables of the targets that have been run.

    Raises
    ------
    InputError
        If `directory` has no current tables, or if one is unreadable or was modified after cavcore
        wrote it.

    Examples
    --------
    >>> results = cavcore.load_results("results/zebra")
    >>> findings = results.tables["findings"]
    """
    directory = parse_path("directory", directory)
    record_files = {name: f"tables/{name}.json" for name in ANALYSES}
    table_files = {table: f"tables/{table}.csv" for table in ANALYSIS_BY_TABLE}
    with wrap_os_errors():
        Verifier(directory).check_unmodified([*record_files.values(), *table_files.values()])
    paths = {name: directory / file for name, file in record_files.items()}
    records = {name: read_record(path) for name, path in paths.items() if path.is_file()}
    if not records:
        raise InputError(
            f"{directory} holds no current tables. Run the study, and pass its output directory, "
            "such as results/adult."
        )
    # cavcore 0.1 left the tables of earlier runs beside newer ones.
    newest = max(records.values(), key=lambda record: record.provenance.created)
    records = {name: record for name, record in records.items() if _are_consistent(record, newest)}
    builders = {}
    with wrap_os_errors():
        for name in records:
            frames = read_tables(directory / table_files[table] for table in ANALYSES[name].tables)
            builders[name] = frames.copy
    directory = directory.absolute()  # later reads must not depend on the working directory
    return Results(
        Report(directory.resolve().name, LazyTables(builders), records, newest.config),
        shifts=partial(_read_stored_shifts, directory, newest),
        examples=partial(_read_stored_examples, directory),
    )
