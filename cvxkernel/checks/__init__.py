"""Checks of anybody's answer, solver, model or loss."""
