"""One weight: its bytes, its form, its recipe and its placeholder."""
