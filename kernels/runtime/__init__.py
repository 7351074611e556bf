"""Compiles CUDA sources with NVRTC, and launches the kernels."""
