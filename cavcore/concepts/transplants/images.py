"""Pasting the part of an image that holds a concept from its examples onto its negatives."""

import math
from collections import Counter
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from cavcore.concepts.transplants import extent, textures, windows
from cavcore.concepts.transplants.base import (
    MIN_UNIT_COUNT,
    NOT_LOCAL,
    Box,
    NotIsolatedError,
    Sample,
    Transplant,
    match_indices,
)
from cavcore.concepts.transplants.image_grid import GridReader
from cavcore.concepts.transplants.image_inputs import ImageSample, Patch
from cavcore.concepts.transplants.positions import LayerSearch, Location
from cavcore.datasets.example_set import Examples
from cavcore.extraction.batching import Shape, get_shapes
from cavcore.extraction.runner import ModelRunner
from cavcore.stats.units import count_units
from cavcore.utils.arrays import Array

_MAX_AREA_SHARE = 1 / 3  # a larger window would carry the confounders along
_MASK_MARGIN = np.array([[-1], [1]])  # in cells; a mask takes only the concept's pixels from it
# A mask must keep this share of the detector's score in a window, at this quantile of some pairs.
_MIN_STRENGTH_SHARE, _STRENGTH_QUANTILE, _TRIAL_PAIR_COUNT = 0.85, 0.15, 32


class ImageTransplanter:
    """Makes pairs for the concepts that share `negatives`."""

    def __init__(self, runner: ModelRunner, negatives: Sample, pair_count: int) -> None:
        self._runner, self._pair_count = runner, pair_count
        self._input_shapes: tuple[Shape, ...] | None = None
        self._negatives = self._load_images(negatives)
        self._image_shape = self._negatives.images[0].shape[:2]
        self._reader = GridReader(runner, self._image_shape)
        self._search = LayerSearch(self._negatives.encoded, self._reader.read_bags)
        self._central_box = windows.make_central_box(self._image_shape)

    def _load_images(self, sample: Sample) -> ImageSample:
        """Encode the examples that have the negatives' most frequent shape."""
        sample = sample.limit(self._pair_count)
        inputs = self._runner.encode_each(sample.examples)
        shapes = list(map(get_shapes, inputs))
        self._input_shapes = self._input_shapes or Counter(shapes).most_common(1)[0][0]
        indices = np.flatnonzero([shape == self._input_shapes for shape in shapes])
        if count_units(sample.labels[indices]) < MIN_UNIT_COUNT:
            raise NotIsolatedError("too few of its examples and negatives have the same size")
        return ImageSample(sample.select(indices), [inputs[index] for index in indices])

    def _cut_from_negatives(self, recipients: Array, boxes: list[Box]) -> list[Patch]:
        """Return for each of `recipients` the window at the same position of another negative."""
        return self._negatives.cut_patches(np.roll(recipients, 1), boxes)

    @cached_property
    def _texture_control(self) -> Examples:
        """All textures share this object, so that it runs through the model once."""
        recipients = np.arange(min(self._pair_count, len(self._negatives.inputs)))
        patches = self._cut_from_negatives(recipients, [self._central_box] * len(recipients))
        return self._negatives.paste_patches(recipients, patches)

    def _transplant_texture(self, concept: ImageSample) -> Transplant:
        recipients = self._texture_control.indices
        donors = np.resize(np.arange(len(concept.inputs)), len(recipients))
        boxes = [self._central_box] * len(donors)
        return Transplant(
            operation="pasted",
            donors=concept.sample.select(donors),
            recipients=self._negatives.sample.select(recipients),
            edited=self._negatives.paste_patches(recipients, concept.cut_patches(donors, boxes)),
            controls=[self._texture_control],
            donor_regions=boxes,
            edited_regions=boxes,
            region_share=windows.compute_area_share(self._central_box, self._image_shape),
            has_random_control=True,
        )

    def _make_boxes(self, location: Location, regions: Array) -> list[Box]:
        grid_shape = self._reader.grid_shapes[location.layout.name]
        return [windows.make_box(cells, grid_shape, self._image_shape) for cells in regions]

    def _is_local(self, location: Location, regions: Array) -> bool:
        boxes = self._make_boxes(location, regions)
        area_share = np.mean([windows.compute_area_share(box, self._image_shape) for box in boxes])
        grid_shape = self._reader.grid_shapes[location.layout.name]
        is_small = bool(area_share <= _MAX_AREA_SHARE)
        return is_small and extent.is_confined(location, grid_shape, regions)

    def _shows_as_strongly(self, location: Location, masked: Examples, whole: Examples) -> bool:
        baseline = np.median(location.detection.get_peaks()[1])
        scores = (
            self._reader.score_examples(location, x[:_TRIAL_PAIR_COUNT]) for x in (masked, whole)
        )
        actual, expected = (np.quantile(values, _STRENGTH_QUANTILE) - baseline for values in scores)
        return bool(actual >= _MIN_STRENGTH_SHARE * expected > 0)

    def _transplant_regions(
        self, concept: ImageSample, location: Location, regions: Array
    ) -> Transplant:
        """Paste each example's window, or only its pixels with the concept's colors."""
        located, candidates = location.detection.select_examples()
        donors, recipients = match_indices(located, candidates, self._pair_count)
        boxes, images = self._make_boxes(location, regions[donors]), concept.images
        patches = concept.cut_patches(donors, boxes)
        # The concept hides a part of the donor's background. So the true control lies between the
        # donor's own background, which has its confounders, and a negative's, which has none.
        foreign = self._cut_from_negatives(recipients, boxes)
        own = list(foreign)
        for k, box in enumerate(boxes):
            if window := windows.find_control_window(box, self._image_shape):
                own[k] = Patch(box, images[donors[k]][np.ix_(*window)])
        paste = partial(self._negatives.paste_patches, recipients)
        edited, controls = paste(patches), [paste(own), paste(foreign)]
        transplant = Transplant(
            operation="pasted",
            donors=concept.sample.select(donors),
            recipients=self._negatives.sample.select(recipients),
            edited=edited,
            controls=controls,
            donor_regions=boxes,
            edited_regions=boxes,
            region_share=np.mean(
                [windows.compute_area_share(x, self._image_shape) for x in boxes]
            ).item(),
            located_share=len(located) / len(images),
            has_random_control=True,
            alternative=(edited, controls[0]),
            layout=location.layout,
            score_batch=self._reader.make_batch_scorer(location),
        )
        # A window's seam can interact with the concept, whose own pixels have no seam.
        find_mask = windows.fit_color_model(
            [x.pixels for x in patches], [x.pixels for x in own + foreign]
        )
        wide = concept.cut_patches(
            donors, self._make_boxes(location, regions[donors] + _MASK_MARGIN)
        )
        masks = [find_mask(patch.pixels) for patch in wide]
        masked = paste([x._replace(mask=mask) for x, mask in zip(wide, masks, strict=True)])
        if not self._shows_as_strongly(location, masked, edited):
            return transplant
        return replace(
            transplant,
            edited=masked,
            controls=[transplant.recipients.examples],
            region_share=np.mean(list(map(np.sum, masks))).item() / math.prod(self._image_shape),
            has_random_control=False,
        )

    @cached_property
    def _are_negatives_textures(self) -> bool:
        return textures.are_textures(self._negatives.images)

    def make_pairs(self, sample: Sample) -> Transplant:
        """Return the pairs for a concept's examples, or raise `NotIsolatedError`."""
        concept = self._load_images(sample)
        is_texture = textures.are_textures(concept.images)
        # Among images that are all uniform, the concept may still be a small mark.
        if is_texture and not self._are_negatives_textures:
            return self._transplant_texture(concept)
        location = self._search.locate_concept(concept.encoded, self._reader.list_layouts())
        regions = extent.find_regions(location, self._reader.grid_shapes[location.layout.name])
        if self._is_local(location, regions):
            return self._transplant_regions(concept, location, regions)
        if is_texture and not textures.differ_only_in_color(concept.images, self._negatives.images):
            return self._transplant_texture(concept)
        raise NotIsolatedError(NOT_LOCAL)
