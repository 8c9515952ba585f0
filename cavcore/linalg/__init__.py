"""Row stacks, Gram matrices and the compiled kernels that the solvers share."""
