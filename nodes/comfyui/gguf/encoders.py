"""A text encoder in llama.cpp's layout, as the state dict that ComfyUI expects."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import comfy.sd
import torch

from ....offload_core.facade import GgufFile, GgufTensor
from .layers import LONG_TABLE
from .tensors import TOKEN_TABLE, UnusableError, as_tensor, is_vision_tower, opened_gguf
from .tokenizers import sentencepiece_model, tekken_model
from .vision import vision_tower_for

State = dict[str, torch.Tensor]

_T5 = ("t5", "t5encoder")
_INTERLEAVING = ("llama", "mistral3")
_GEMMA = ("gemma2", "gemma3")
_ARCHITECTURES = (*_T5, *_INTERLEAVING, "qwen2", "qwen2vl", "qwen3", "qwen3vl", *_GEMMA)
_TEKKEN_TOKENS = 131072

_T5_OUTER = {"token_embd": "shared", "enc.output_norm": "encoder.final_layer_norm"}
_T5_INNER = {
    **{f"attn_{each}": f"layer.0.SelfAttention.{each}" for each in "qkvo"},
    "attn_rel_b": "layer.0.SelfAttention.relative_attention_bias",
    "attn_norm": "layer.0.layer_norm",
    "ffn_norm": "layer.1.layer_norm",
    "ffn_gate": "layer.1.DenseReluDense.wi_0",
    "ffn_up": "layer.1.DenseReluDense.wi_1",
    "ffn_down": "layer.1.DenseReluDense.wo",
}
_DECODER_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_DECODER_INNER = {
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
    "attn_output": "self_attn.o_proj",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_GEMMA_INNER = _DECODER_INNER | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def text_encoders_in(paths: Sequence[Path]) -> dict[Path, State]:
    """A vision tower among the files goes into its encoder, and gets no state of its own."""
    states, towers = {}, []
    for path in paths:
        with opened_gguf(path) as file:
            if is_vision_tower(file):
                towers.append(path)
            else:
                states[path] = _state_of(file)
    seeing = [path for path, state in states.items() if comfy.sd.detect_te_model(state) is comfy.sd.TEModel.QWEN25_7B]
    for path in seeing:
        if not any(name.startswith("visual.") for name in states[path]):
            states[path] |= vision_tower_for(path, len(states[path].get("model.norm.weight", ())), towers)
    if towers and not seeing:
        with opened_gguf(towers[0]):
            raise UnusableError(
                "is a vision tower (mmproj), which loads only beside Qwen2.5-VL 7B. Choose the encoder's file"
            )
    return states


def _state_of(file: GgufFile) -> State:
    if TOKEN_TABLE not in file.tensors:  # Other converters keep the original names.
        return {name: as_tensor(each, torch.float16) for name, each in file.tensors.items()}
    architecture, table = file.field("general.architecture"), file.tensors[TOKEN_TABLE]
    if architecture not in _ARCHITECTURES:
        raise UnusableError(
            f"is a language model of the kind {architecture!r:.50}, whose layout Spillway does not know. "
            f"It knows {', '.join(_ARCHITECTURES)}"
        )
    state = {
        key: _tensor(file, architecture, name)
        for name in file.tensors
        if (key := _comfyuis_name(name, architecture, file.tensors))
    }
    # ComfyUI brings the other tokenizers itself.
    if architecture in _GEMMA or (architecture in _T5 and table.shape[0] >= LONG_TABLE):
        state["spiece_model"] = sentencepiece_model(file.field, merges_pairs=architecture in _GEMMA)
    elif architecture in _INTERLEAVING and table.shape[0] == _TEKKEN_TOKENS:
        state["tekken_model"] = tekken_model(file.field)
    return state


def _comfyuis_name(name: str, architecture: str, all_names: Mapping[str, GgufTensor]) -> str | None:
    """None for what ComfyUI has no use for, such as T5's decoder."""
    if architecture in _T5:
        is_gated = "enc.blk.0.ffn_gate.weight" in all_names
        outer, inner = _T5_OUTER, _T5_INNER if is_gated else _T5_INNER | {"ffn_up": "layer.1.DenseReluDense.wi"}
        pattern, blocks = r"enc\.blk\.(\d+)\.(\w+)", "encoder.block"
    else:
        outer, inner = _DECODER_OUTER, _GEMMA_INNER if architecture in _GEMMA else _DECODER_INNER
        pattern, blocks = r"blk\.(\d+)\.(\w+)", "model.layers"
    layer, _, role = name.rpartition(".")
    if (match := re.fullmatch(pattern, layer)) and match[2] in inner:
        return f"{blocks}.{match[1]}.{inner[match[2]]}.{role}"
    return f"{outer[layer]}.{role}" if layer in outer else None


def _tensor(file: GgufFile, architecture: str, name: str) -> torch.Tensor:
    stored = file.tensors[name]
    if name == TOKEN_TABLE:
        # ComfyUI-GGUF decodes a long table to fp16 as it loads, and a short one to fp32 at each use.
        dtype, kept = (torch.float16, ("F16",)) if stored.shape[0] >= LONG_TABLE else (torch.float32, ("F16", "F32"))
        return as_tensor(stored, dtype, as_blocks=stored.kind not in kept)
    tensor = as_tensor(stored, torch.float16, _interleaved_heads(file, architecture, name))
    # Gemma's norms add 1 to their weights. llama.cpp has done that already.
    return tensor.float() - 1 if architecture in _GEMMA and name.endswith("norm.weight") else tensor


def _interleaved_heads(file: GgufFile, architecture: str, name: str) -> int:
    layer = name.rpartition(".")[0]
    if architecture not in _INTERLEAVING or not layer.endswith((".attn_q", ".attn_k")):
        return 0
    heads = file.field(f"{architecture}.attention.head_count")
    if layer.endswith("k"):
        heads = file.field(f"{architecture}.attention.head_count_kv") or heads
    if type(heads) is not int or heads < 1 or file.tensors[name].shape[0] % (2 * heads):
        raise UnusableError(f"is damaged: its count of attention heads does not fit {name}")
    return heads
