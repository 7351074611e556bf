"""GGUF files as ComfyUI's models, with the arithmetic of the pack ComfyUI-GGUF."""
