"""Errors, sizes, cancelling, and helpers for tensors. Every other folder may use them."""
