"""A model in, a point out: the conic solvers, the native one, and the choice between them."""
