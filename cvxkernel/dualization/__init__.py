"""`ck.dual` and `ck.conjugate`, which give their results as cvxpy objects."""
