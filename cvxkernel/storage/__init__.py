"""Saved models: a ZIP archive of one JSON document and NumPy arrays, with no pickle."""
