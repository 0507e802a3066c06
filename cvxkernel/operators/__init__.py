"""Products with, and blocks of, kernel matrices, and their caches."""
