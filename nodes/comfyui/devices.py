"""The choices for a loader's `device`."""

import torch

DEFAULT_DEVICE = "default"


def device_choices() -> list[str]:
    return [DEFAULT_DEVICE, "cpu", *(f"gpu:{index}" for index in range(torch.cuda.device_count()))]


def device_named(choice: str) -> torch.device | None:
    """None leaves it to ComfyUI."""
    if choice not in device_choices():
        raise ValueError(f"device: {choice!r} is not one of {', '.join(device_choices())}.")
    return None if choice == DEFAULT_DEVICE else torch.device(choice.replace("gpu", "cuda"))
