"""A real ComfyUI and generated models, for the tests, the demo and the benchmarks."""
