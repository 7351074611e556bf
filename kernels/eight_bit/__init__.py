"""Turns the rows of a matrix into 8-bit operands in one pass, and scales their product."""
