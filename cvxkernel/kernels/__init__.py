"""Kernels, the Gram operator and its atoms."""
