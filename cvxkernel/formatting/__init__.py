"""Duals and conjugates as text and LaTeX."""
