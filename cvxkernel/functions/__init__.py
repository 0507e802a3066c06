"""Convex analysis: conjugates as cvxpy expressions, and scalar functions as NumPy code."""
