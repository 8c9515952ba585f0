"""When to represent a layer by its Gram matrix instead of its rows.

A study and a call of `fit_cavs` have different rules. A study stores one representation for all of
its fits, whereas one call must recover the cost of the matrix with its own fits. The workflow
imports this module where NumPy is not installed.
"""

MAX_NARROW_WIDTH = 64  # up to this width the primal solvers are faster for any number of rows


def uses_gram(width: int, pool_size: int, row_count: int) -> bool:
    """Return whether a study stores the Gram matrix of a layer's `row_count` rows."""
    return width > MAX_NARROW_WIDTH and width >= max(pool_size, row_count / 2)


def uses_gram_for_batch(width: int, row_count: int, rows_per_fit: int, fit_count: int) -> bool:
    """Return whether a layer is wider than tall, and `fit_count` fits amortise its Gram matrix."""
    is_wide = width > max(MAX_NARROW_WIDTH, row_count)
    return is_wide and row_count**2 <= fit_count * max(4 * rows_per_fit**2, width)
