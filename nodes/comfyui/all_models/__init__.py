"""The switch that puts every model of a queued job on Spillway."""
