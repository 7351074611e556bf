"""What differs between operating systems. It imports no torch, so a batch can use it before ComfyUI starts."""
