"""CUDA sources, their launchers, and a plain torch reference for each. It imports nothing of the project."""
