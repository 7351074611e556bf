"""Device memory: address ranges, and how models share a device."""
