"""The records of the examples page. This module imports no numerical library."""

from dataclasses import dataclass, field

from cavcore.utils.tables import Record

# Below this AUC, the ends of a ranking by strength are mostly decided by other properties.
MIN_RANKING_AUC = 0.7


@dataclass(frozen=True)
class ExampleReference:
    """Where an example comes from, and the concept's strength in it."""

    strength: float  # 0 is the mean of the negatives, and 1 that of the concept's examples
    file: str = ""
    line: int | None = None
    row: int | None = None


@dataclass(frozen=True)
class Thumbnail:
    """The preview of an example: an image, a text or a table row. It may be empty."""

    image: bytes = b""
    image_format: str = "png"
    heat_map: bytes = b""  # a PNG overlay for `image`
    segments: list[str] | None = None  # of a text
    shades: list[int] | None = None  # of each segment, where 0 is no highlight
    cells: dict[str, str] = field(default_factory=dict)  # of a table row, by column
    original_cells: dict[str, str] = field(default_factory=dict)  # of those that were edited
    box: list[float] | None = None  # top, left, height and width, as fractions of `image`


@dataclass(frozen=True)
class GalleryExample(Record):
    """An example in a concept's gallery. The records of one group are consecutive."""

    table = "galleries"
    is_paired: bool  # whether the concept's examples are paired with its negatives
    auc: float  # of the strengths, for held-out examples of the concept against its negatives
    is_edited: bool  # whether cavcore made it from the example at `reference`
    kind: str  # of its group: "sample", "negatives", "strongest" or "weakest"
    set_role: str
    set_name: str
    reference: ExampleReference
    thumbnail: Thumbnail


@dataclass(frozen=True)
class PairPreview(Record):
    """One side of a pair that cavcore made. The records of one pair are consecutive."""

    table = "pair_previews"
    pair: int  # its number within the concept
    side: str  # "source" of the region, "with" the concept, or "without" it
    operation: str  # see `TransplantSummary`
    example: str  # the name of the example that it shows
    class_name: str  # the class that the concept moves most on average
    change: float  # of that class's target in this pair
    thumbnail: Thumbnail


class MovedPair(PairPreview):
    """One side of one of a concept's own pairs, among those whose output changes most."""

    table = "moved_pairs"
