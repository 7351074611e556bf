"""Smaller forms of a linear's weight, which stay so in VRAM and on the link."""
