"""ComfyUI as a batch runs it: in its own process, with no server."""
