"""The dual of a model, and the certificate of a given point. Nothing here uses our solvers."""
