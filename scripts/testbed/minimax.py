"""A small MiniMax H3 with seeded random values, a LoRA for it, and its sampler. ComfyUI must be started first."""

from typing import Any

import comfy.ldm.minimax.model
import comfy.nested_tensor
import nodes
import torch

from . import checkpoints
from .checkpoints import Shapes, Tensors
from .stand_in_nodes import random_conditioning

# int8 convrot rotates 256 inputs at a time. At this width every block linear is also above the 16 KB up to which
# dynamic VRAM merges a LoRA, and does not apply it on the fly.
_WIDTH = 256
_CURVE_POINTS, _CURVE_WIDTH = 9, 8


def shapes(curves: bool = False, width: int = _WIDTH) -> Shapes:
    """With `curves`, the form in which a table replaces the time embedder, and feeds float32 to each block's adaln."""
    return checkpoints.shapes_of(
        comfy.ldm.minimax.model.MiniMaxH3Model,
        **{"hidden_size": width, "num_attention_heads": width // 128, "ffn_hidden_size": width},
        **{"num_layers": 2, "token_refiner_num_layers": 1, "time_embed_hidden_size": width},
        text_dim=width // 2,  # Text as wide as the model would skip the token refiner.
        time_embed_dim=_CURVE_WIDTH if curves else _WIDTH,
        adaln_curve_grid=_CURVE_POINTS if curves else None,
    )


def weights(stored_as: str, model_shapes: Shapes) -> Tensors:
    """`stored_as` is "bf16" or a `comfy_quant` format, such as "float8_e4m3fn" or "int8_tensorwise"."""
    tensors = checkpoints.random_weights(model_shapes, torch.bfloat16)
    return tensors if stored_as == "bf16" else checkpoints.quantized(tensors, stored_as, _can_be_quantized)


def lora(model_shapes: Shapes) -> dict[str, torch.Tensor]:
    """On every linear, and so also on those that the model runs in float32."""
    tensors = checkpoints.random_lora(model_shapes, rank=4, chosen=_is_linear)
    return {key: tensor.cpu() for key, tensor in tensors}


def sample(model: Any, steps: int = 2) -> torch.Tensor:
    """The video's latent and the audio's, flattened and joined."""
    text = random_conditioning(model, seed=1, tokens=8)
    video, audio = torch.zeros(1, 24, 2, 4, 4), torch.zeros(1, 32, 2, 8)
    latent = {"samples": comfy.nested_tensor.NestedTensor((video, audio))}
    with torch.inference_mode():
        (sampled,) = nodes.common_ksampler(model, 0, steps, 1.0, "euler", "simple", text, text, latent)
    result = torch.cat([each.flatten() for each in sampled["samples"].unbind()])
    if not result.isfinite().all():
        raise ArithmeticError("The result is not finite.")
    return result


def _is_linear(name: str, shape: torch.Size) -> bool:
    return name.endswith(".weight") and len(shape) == 2


def _can_be_quantized(name: str, shape: torch.Size) -> bool:
    return checkpoints.is_block_linear(name, shape) and shape[1] % _WIDTH == 0
