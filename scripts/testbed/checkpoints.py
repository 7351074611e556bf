"""Checkpoints and LoRAs with the shapes of real models and seeded random values. ComfyUI must be started first."""

import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import comfy.ldm.flux.model
import comfy.ldm.lumina.model
import comfy.ldm.wan.model
import comfy.model_management
import safetensors.torch
import torch
from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor

from spillway.offload_core.files.checkpoint import DTYPES

Shapes = dict[str, torch.Size]
Tensors = Iterable[tuple[str, torch.Tensor]]

# The header is written last, into this space. As in real files, the data then starts off any page boundary.
_HEADER_BYTES = 256 * 1024 + 104
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_QUANTIZE_OPTIONS: dict[str, dict[str, Any]] = {
    "float8_e4m3fn": {"scale": "recalculate"},
    "float8_e5m2": {"scale": "recalculate"},
    "int8_tensorwise": {"per_channel": True, "convrot": True},
}
# No GPU multiplies two e5m2 matrices.
_MARKER_OPTIONS = {"int8_tensorwise": {"convrot": True}, "float8_e5m2": {"full_precision_matrix_mult": True}}


def flux_config(hidden: int = 3072, double: int = 19, single: int = 38, text_width: int = 4096) -> dict[str, Any]:
    """The defaults are Flux-dev's."""
    return {
        "in_channels": 16,
        "out_channels": 16,
        "vec_in_dim": 768,
        "context_in_dim": text_width,
        "hidden_size": hidden,
        "mlp_ratio": 4.0,
        "num_heads": hidden // 128,
        "depth": double,
        "depth_single_blocks": single,
        "axes_dim": [16, 56, 56],
        "theta": 10000,
        "patch_size": 2,
        "qkv_bias": True,
        "guidance_embed": True,
        "txt_ids_dims": [],
    }


def shapes_of(model_class: Any, operations: Any = torch.nn, **config: Any) -> Shapes:
    model = model_class(**config, device="meta", operations=operations)
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def flux_shapes(**sizes: int) -> Shapes:
    return shapes_of(comfy.ldm.flux.model.Flux, **flux_config(**sizes))


def wan_shapes(dim: int = 5120, ffn_dim: int = 13824, blocks: int = 40) -> Shapes:
    """The defaults are Wan 14B's."""
    return shapes_of(comfy.ldm.wan.model.WanModel, dim=dim, ffn_dim=ffn_dim, num_heads=dim // 128, num_layers=blocks)


def z_image_shapes(layers: int = 30) -> Shapes:
    """ComfyUI detects it only at its full width."""
    return shapes_of(
        comfy.ldm.lumina.model.NextDiT,
        **{"in_channels": 16, "dim": 3840, "cap_feat_dim": 2560, "n_layers": layers, "n_heads": 30, "qk_norm": True},
        **{"axes_dims": [32, 48, 48], "ffn_dim_multiplier": 8 / 3},
        **{"z_image_modulation": True, "pad_tokens_multiple": 32},
    )


def random_tensor(name: str, shape: Iterable[int], scale: float = 1.0) -> torch.Tensor:
    device = comfy.model_management.get_torch_device()
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    return torch.randn(tuple(shape), generator=generator, device=device).mul_(scale)


def random_weights(shapes: Shapes, dtype: torch.dtype, seed: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """Scaled so that activations stay finite through a deep model."""
    for name, shape in shapes.items():
        scale = 0.5 / math.sqrt(math.prod(shape[1:])) if len(shape) > 1 else 0.02
        values = random_tensor(f"{name} {seed}" if seed else name, shape, scale)
        is_norm_gain = len(shape) == 1 and not name.endswith("bias")
        yield name, (values + 1 if is_norm_gain else values).to(dtype)


def is_block_linear(name: str, shape: torch.Size) -> bool:
    return "blocks." in name and name.endswith(".weight") and len(shape) == 2


def quantized(
    tensors: Tensors, quant_format: str, chosen: Callable[[str, torch.Size], bool] = is_block_linear
) -> Iterator[tuple[str, torch.Tensor]]:
    """Store the blocks' linears in one of ComfyUI's `comfy_quant` formats. int8 is stored as convrot."""
    marker = json.dumps({"format": quant_format, **_MARKER_OPTIONS.get(quant_format, {})})
    for name, tensor in tensors:
        if chosen(name, tensor.shape):
            layout = QUANT_ALGOS[quant_format]["comfy_tensor_layout"]
            packed = QuantizedTensor.from_float(tensor, layout, **_QUANTIZE_OPTIONS.get(quant_format, {}))
            for key, part in packed.state_dict(name).items():
                yield key, part.view(torch.uint8) if part.dtype == torch.float8_e8m0fnu else part
            yield name.removesuffix("weight") + "comfy_quant", torch.tensor(list(marker.encode()), dtype=torch.uint8)
        else:
            yield name, tensor


def random_lora(
    shapes: Shapes, rank: int, seed: int = 0, chosen: Callable[[str, torch.Size], bool] = is_block_linear
) -> Iterator[tuple[str, torch.Tensor]]:
    """A LoRA on every linear of every block, unless others are chosen."""
    for name, shape in shapes.items():
        if chosen(name, shape):
            layer = "diffusion_model." + name.removesuffix(".weight")
            up = random_tensor(f"{layer} up {seed}", (shape[0], rank), 0.1 / math.sqrt(rank))
            down = random_tensor(f"{layer} down {seed}", (rank, shape[1]), 1 / math.sqrt(shape[1]))
            yield f"{layer}.lora_up.weight", up.bfloat16()
            yield f"{layer}.lora_down.weight", down.bfloat16()


def write(path: Path, tensors: Tensors, metadata: dict[str, str] | None = None) -> Path:
    """Write safetensors one tensor at a time, so that the file may be larger than RAM."""
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    partial = path.with_suffix(".partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    staging = torch.empty(0, dtype=torch.uint8)
    with partial.open("wb") as file:
        file.seek(8 + _HEADER_BYTES)
        for name, tensor in tensors:
            if staging.numel() < tensor.nbytes:
                staging = torch.empty(tensor.nbytes, dtype=torch.uint8, pin_memory=tensor.is_cuda)
            file.write(staging[: tensor.nbytes].copy_(tensor.reshape(-1).view(torch.uint8)).numpy().data)
            offsets, end = [end, end + tensor.nbytes], end + tensor.nbytes
            header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        text = json.dumps(header, separators=(",", ":")).encode()
        if len(text) > _HEADER_BYTES:
            raise ValueError(f"The header of {path} needs {len(text)} bytes.")
        file.seek(0)
        file.write(_HEADER_BYTES.to_bytes(8, "little") + text.ljust(_HEADER_BYTES))
    return partial.replace(path)


def aligned_copy(source: Path, path: Path) -> Path:
    """On some CPUs stock's last bits depend on where a file's data starts, so start it as the generated files do."""
    return write(path, safetensors.torch.load_file(source).items())


def write_shards(folder: Path, stem: str, tensors: dict[str, torch.Tensor], count: int) -> Path:
    """Returns the index."""
    names = [f"{stem}-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
    homes = {key: names[position % count] for position, key in enumerate(tensors)}
    for name in names:
        write(folder / name, ((key, tensor) for key, tensor in tensors.items() if homes[key] == name))
    index = folder / f"{stem}.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": homes}), encoding="utf-8")
    return index
