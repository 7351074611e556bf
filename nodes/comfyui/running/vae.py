"""A VAE under the engine."""

import contextlib
import math
from typing import Any

import comfy.sd
import torch

from ....offload_core.facade import Override
from .patcher import SpillwayPatcher
from .runs import StepMethod, running

# A tile's estimate is not known here. Running out of memory corrects a guess that is too low.
_TILED_SHARE = 0.25


def override_vae_methods(model: torch.nn.Module, dynamic: bool) -> list[Override]:
    names = ("decode", "encode", "decode_tiled", "encode_tiled")
    return [StepMethod(model, name) for name in names if hasattr(type(model), name)]


class OffloadedVAE(comfy.sd.VAE):
    def __getstate__(self) -> dict[str, Any]:
        """Tiling packs copy a VAE. While the engine has the module, its copy gets nothing of stock's dynamic VRAM."""
        if isinstance(self.patcher, SpillwayPatcher):
            self.patcher.offloaded.rest()
        return dict(vars(self))

    def decode(self, samples_in: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        with self._running("decode", samples_in.shape, self._bytes_to_decode(samples_in)):
            return super().decode(samples_in, *args, **kwargs)

    def decode_tiled(self, samples: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        guess = self._bytes_to_decode(samples) * _TILED_SHARE
        with self._running(repr(("decode tiles", args, kwargs)), samples.shape, guess):
            return super().decode_tiled(samples, *args, **kwargs)

    def encode(self, pixel_samples: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        with self._running("encode", pixel_samples.shape, self._bytes_to_encode(pixel_samples)):
            return super().encode(pixel_samples, *args, **kwargs)

    def encode_tiled(self, pixel_samples: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        guess = self._bytes_to_encode(pixel_samples) * _TILED_SHARE
        with self._running(repr(("encode tiles", args, kwargs)), pixel_samples.shape, guess):
            return super().encode_tiled(pixel_samples, *args, **kwargs)

    def get_sd(self) -> dict[str, torch.Tensor]:
        is_ours = isinstance(self.patcher, SpillwayPatcher)
        state: dict[str, torch.Tensor] = self.patcher.model_state_dict_for_saving() if is_ours else super().get_sd()
        return state

    def _running(self, task: str, shape: torch.Size, guess: float) -> contextlib.AbstractContextManager[None]:
        return running(self.patcher, (task, tuple(shape)), math.ceil(guess))

    def _bytes_to_decode(self, samples: torch.Tensor) -> float:
        samples = samples[:, :, 0] if self.latent_dim == 2 and samples.ndim == 5 else samples
        return float(self.memory_used_decode(samples.shape, self.vae_dtype))

    def _bytes_to_encode(self, pixels: torch.Tensor) -> float:
        pixels = pixels.movedim(-1, 1)
        if self.latent_dim == 3 and pixels.ndim < 5:
            pixels = pixels.unsqueeze(2) if self.not_video else pixels.movedim(1, 0).unsqueeze(0)
        return float(self.memory_used_encode(pixels.shape, self.vae_dtype))
