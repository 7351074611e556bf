"""All that knows ComfyUI's internals."""
