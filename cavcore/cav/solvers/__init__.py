"""Solvers that minimise ½‖w‖² + Σ |cost_i| · loss(sign(cost_i) · (w·x_i + intercept)).

A cost combines a row's label, its multiplicity, its class weight and the penalty. A margin is
w·x_i + intercept, and the dual coefficients `alpha` give w = Σ alpha_i · x_i. The rows are centred.

Primal solvers read coordinates and dual solvers read a Gram matrix. They release the GIL and call
no BLAS. Their `fit_batch` kernels take the fields of `cavcore.cav.batch.Problems`, and write into
output arrays that must be zero. Each has its own loop over the batch, because numba cannot cache a
function that takes another as an argument.
"""
