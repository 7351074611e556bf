"""Calls into Windows. Only `dxgi` can be imported elsewhere."""
