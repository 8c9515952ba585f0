"""Previews of those of a concept's own pairs in which the model's output changes most."""

from collections.abc import Iterator

import numpy as np

from cavcore.analyses.effects.pair_changes import list_example_names
from cavcore.analyses.galleries import MovedPair
from cavcore.analyses.thumbnails import make_pair_thumbnails
from cavcore.concepts.interventions import InterventionRunner
from cavcore.extraction.metadata import SetName


def select_moved_pairs(runner: InterventionRunner, concept: str, count: int) -> Iterator[MovedPair]:
    """Yield both sides of up to `count` pairs, for the class that `concept` moves most."""
    names: list[SetName] = [("concept", concept), ("negatives", concept)]
    changes = runner.get_baseline_targets(names[0]) - runner.get_baseline_targets(names[1])
    class_index = int(np.abs(changes).mean(axis=0).argmax())
    changes, class_name = changes[:, class_index], runner.extractor.setup.classes[class_index].name
    indices = np.argsort(-np.abs(changes), kind="stable")[: min(count, np.count_nonzero(changes))]
    if not len(indices):
        return
    sets = [runner.extractor.get_examples(name)[indices] for name in names]
    thumbnails = make_pair_thumbnails(runner.model_runner, *sets)
    example_names = list(map(list_example_names, sets))
    for pair, change in enumerate(changes[indices].tolist()):
        for k, side in enumerate(("with", "without")):
            example, thumbnail = example_names[k][pair], thumbnails[k][pair]
            yield MovedPair(pair, side, "", example, class_name, change, thumbnail, concept=concept)
