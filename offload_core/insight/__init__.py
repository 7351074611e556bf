"""Reports and forecasts."""
