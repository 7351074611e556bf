"""All that knows ComfyUI's internals: loading, the patcher, LoRA and stock quantized tensors."""
