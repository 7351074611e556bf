"""The nodes and HTTP routes. All that knows ComfyUI's internals is in `comfyui`."""
