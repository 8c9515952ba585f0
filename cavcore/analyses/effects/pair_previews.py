"""Previews of the pairs that cavcore made, by which a reader can judge them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cavcore.analyses.effects.pair_changes import list_example_names
from cavcore.analyses.galleries import PairPreview
from cavcore.analyses.thumbnails import make_boxed_thumbnails, make_marked_thumbnail
from cavcore.concepts.transplants.base import Transplant
from cavcore.extraction.image_layout import convert_to_pixels
from cavcore.extraction.runner import ModelRunner
from cavcore.utils.arrays import Array

_PREVIEW_COUNT = 6  # the pairs are in random order, so the first ones are a fair sample


def make_pair_previews(
    runner: ModelRunner,
    concept: str,
    classes: Sequence[str],
    transplant: Transplant,
    changes: Array,
) -> Iterator[PairPreview]:
    """Yield the sides of the first pairs. `changes` has the shape (pairs, classes)."""
    shown = slice(min(_PREVIEW_COUNT, len(changes)))
    donors, recipients = transplant.donors.examples[shown], transplant.recipients.examples[shown]
    is_pasted = transplant.operation == "pasted"
    edited_regions: Sequence[Any] = transplant.edited_regions[shown]
    control_regions = edited_regions
    if not is_pasted:  # an empty span centers the excerpt of a long text on the edit
        empty_regions = [[(start, start)] for (start, _), *_ in edited_regions]
        control_regions = (transplant.control_regions or empty_regions)[shown]
    sides = [
        ("source", donors, donors, transplant.donor_regions[shown]),
        ("with", recipients, transplant.edited[shown], edited_regions),
        ("without", recipients, transplant.controls[0][shown], control_regions),
    ]
    sides = sides[1:] if transplant.operation == "removed" else sides
    regions: list[Any] = [region for *_, side_regions in sides for region in side_regions]
    if is_pasted:
        inputs = (values for _, _, side, _ in sides for values in runner.get_input_arrays(side))
        images = [pixels for pixels in map(convert_to_pixels, inputs) if pixels is not None]
        thumbnails = make_boxed_thumbnails(images, regions)
    else:
        texts = (text for _, _, side, _ in sides for text in side.load_texts())
        thumbnails = list(map(make_marked_thumbnail, texts, regions))
    names = [list_example_names(originals) for _, originals, _, _ in sides]
    top_class = int(np.abs(changes.mean(axis=0)).argmax())
    for pair in range(len(donors)):
        for k, (side, *_) in enumerate(sides):
            yield PairPreview(
                concept=concept,
                pair=pair,
                side=side,
                operation=transplant.operation,
                example=names[k][pair],
                class_name=classes[top_class],
                change=float(changes[pair, top_class]),
                thumbnail=thumbnails[k * len(donors) + pair],
            )
