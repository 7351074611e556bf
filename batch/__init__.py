"""Runs a workflow once for each row of a file. Nothing here imports torch, which ComfyUI must be the first to do."""
