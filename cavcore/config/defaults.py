"""Defaults and thresholds that the schema shares with the solvers and the statistics."""

# Each CAV method is the module of that name in `cavcore.cav.methods`.
DEFAULT_PENALTIES: dict[str, float | None] = {
    "logistic": 1.0,
    "hinge": 0.01,
    "dom": None,
    "sgd": 0.01,
}
DEFAULT_METHODS = ("logistic", "hinge", "dom")
DEFAULT_SEED = 0
# From this multiple of a concept's size, the null's random sets are drawn from the pool alone.
LARGE_POOL_FACTOR = 4
# Below this held-out AUC, a method's CAVs do not separate a concept from its negatives.
WEAK_AUC_THRESHOLD = 0.6
