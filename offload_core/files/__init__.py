"""Checkpoints, memory maps, reads and spill files."""
