"""The ring buffer on the device, its schedule and its timing."""
