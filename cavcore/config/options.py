"""The config sections for CAV fitting, statistics and figures."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from cavcore.config.base import AnyCase, FrozenModel, OneOrMore, Section
from cavcore.config.defaults import DEFAULT_METHODS, DEFAULT_PENALTIES, DEFAULT_SEED
from cavcore.utils.errors import suggest_choices


def _check_method_name(name: str) -> str:
    if name not in DEFAULT_PENALTIES:
        raise ValueError(f"there is no method {name!r}. {suggest_choices(name, DEFAULT_PENALTIES)}")
    return name


MethodName = Annotated[str, AnyCase, AfterValidator(_check_method_name)]
FigureFormat = Annotated[Literal["png", "pdf", "svg"], AnyCase]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Unique = AfterValidator(lambda values: list(dict.fromkeys(values)))
Ascending = AfterValidator(lambda values: sorted(set(values)))  # also drops duplicates
NonEmpty = Field(min_length=1)


class Cav(Section):
    """The section `cav`: the methods, and the size and number of their random sets."""

    methods: Annotated[list[MethodName], OneOrMore, Unique, NonEmpty] = list(DEFAULT_METHODS)
    n_random: Count = 50
    runs: Annotated[int, Field(ge=1, le=100_000)] = 20
    penalty: dict[MethodName, PositiveFloat] = {}
    class_weight: Annotated[Literal["auto", "none", "balanced"], AnyCase] = "auto"


class Significance(Section):
    """The section `significance`: the permutation tests and the false discovery rate."""

    permutations: Annotated[Count | Literal["auto"], AnyCase] = "auto"
    level: Annotated[float, Field(ge=1e-4, lt=1)] = 0.05
    relative: bool = True


class Effects(Section):
    """The section `effects`: how a concept's effect on the model's output is measured."""

    add_to: Annotated[Literal["auto", "negatives", "class"], AnyCase] = "auto"
    examples: Annotated[int, Field(ge=2, le=100_000)] = 64
    negligible: Annotated[NonNegativeFloat | Literal["auto"], AnyCase] = "auto"


class Variability(Section):
    """The section `variability`: the set sizes and repetitions of the variance curves."""

    n_random: Annotated[list[Count], OneOrMore, Ascending, NonEmpty] = [10, 20, 50, 100, 200, 300]
    draws: Annotated[int, Field(ge=2, le=10_000)] = 10
    repeats: Annotated[int, Field(ge=1, le=1000)] = 10
    budget: Count | None = None


class Precision(Section):
    """The section `precision`: the targets for which sample sizes are advised."""

    margin: Annotated[float, Field(ge=0.001, lt=1)] = 0.05
    cosine: Annotated[float, Field(gt=0, lt=1)] = 0.95


class Figures(Section):
    """The section `figures`: file formats and resolution."""

    formats: Annotated[list[FigureFormat], OneOrMore, Unique] = ["png", "pdf"]
    dpi: Annotated[int, Field(ge=30, le=1200)] = 150


class Options(Section):
    """The sections that need no model and no files, which the functions on arrays share."""

    seed: NonNegativeInt = DEFAULT_SEED
    effects: Effects = Effects()
    cav: Cav = Cav()
    significance: Significance = Significance()
    variability: Variability = Variability()
    precision: Precision = Precision()
    figures: Figures = Figures()


class FitSettings(FrozenModel):
    """The settings that determine a CAV fit, with a penalty for each selected method."""

    seed: int
    methods: list[str]
    n_random: int
    penalty: dict[str, float | None]
    class_weight: str

    @classmethod
    def from_config(cls, options: Options) -> Self:
        """Select the settings from `options`, and apply the default penalties."""
        cav = options.cav
        penalty = {name: cav.penalty.get(name, DEFAULT_PENALTIES[name]) for name in cav.methods}
        unchanged = cav.model_dump(include={"methods", "n_random", "class_weight"})
        return cls(seed=options.seed, penalty=penalty, **unchanged)
