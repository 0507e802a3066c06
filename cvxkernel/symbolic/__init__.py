"""Conjugates as formulas. Only `source` and `formula` can be imported without loading SymPy."""
