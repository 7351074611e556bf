"""Decodes the block formats of GGUF files."""
