"""The numerical problems, without the user's cvxpy objects."""
