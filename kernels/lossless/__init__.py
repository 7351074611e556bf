"""Lossless packing of floats."""
