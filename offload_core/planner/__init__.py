"""Pure functions with one aim: streamed bytes are even over compute time."""
