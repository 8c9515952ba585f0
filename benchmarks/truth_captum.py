"""The baseline of truth.py: Captum's default classifier, with the t-test of Captum's tutorial."""

import warnings

import numpy as np
import torch
from captum.concept._utils.classifier import DefaultClassifier  # has no public import path
from scipy import stats
from torch.utils.data import DataLoader, TensorDataset

RUN_COUNT, N_RANDOM, SIGNIFICANCE_LEVEL = 10, 50, 0.05


def compute_captum_signs(
    concepts: list[np.ndarray], pool: np.ndarray, class_gradients: list[np.ndarray]
) -> np.ndarray:
    """Return the sign of each significant score, and otherwise 0, of shape (concepts, classes).

    Every input array has the shape (examples, width).
    """
    rng = np.random.default_rng(0)

    def draw_random_set() -> np.ndarray:
        return pool[rng.choice(len(pool), N_RANDOM, replace=False)]

    def compute_scores(positives: np.ndarray) -> list[float]:
        rows = torch.from_numpy(np.concatenate([positives, draw_random_set()]))
        labels = (torch.arange(len(rows)) >= len(positives)).long()
        classifier = DefaultClassifier()
        classifier.train_and_eval(DataLoader(TensorDataset(rows, labels), len(rows)))
        cav = classifier.weights()[list(classifier.classes()).index(0)].numpy()
        return [np.mean(gradients @ cav > 0) for gradients in class_gradients]

    # Later scenarios train from torch's global random state, so it is restored afterwards.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        np.random.seed(0)
        random_scores = [compute_scores(draw_random_set()) for _ in range(RUN_COUNT)]
        tests = [
            stats.ttest_ind([compute_scores(rows) for _ in range(RUN_COUNT)], random_scores)
            for rows in concepts
        ]
    return np.nan_to_num(
        [np.sign(test.statistic) * (test.pvalue <= SIGNIFICANCE_LEVEL) for test in tests]
    )
