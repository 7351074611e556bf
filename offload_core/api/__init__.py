"""The public names, and the further controls that applications need."""
