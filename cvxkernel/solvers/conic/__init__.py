"""Solving either form with one of cvxpy's solvers."""
