"""From a file, or from another loader, to one of our patchers."""
