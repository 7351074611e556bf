"""Steps: plan, apply, serve."""
