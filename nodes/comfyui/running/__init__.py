"""A model under the engine, as ComfyUI's memory manager and samplers see it."""
