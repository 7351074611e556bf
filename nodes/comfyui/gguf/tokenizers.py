"""Rebuilds, from a GGUF file's metadata, the tokenizers that ComfyUI expects among an encoder's tensors."""

import base64
import importlib
import json
from collections.abc import Callable
from typing import Any

import torch

from .tensors import UnusableError

Field = Callable[[str], Any]

# llama.cpp numbers the kinds of token as SentencePiece does.
_UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE = 2, 3, 4, 6
_GEMMAS_CONTROLS = {"pad_piece": "<pad>", "eos_piece": "<eos>", "bos_piece": "<bos>"}
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def sentencepiece_model(field: Field, merges_pairs: bool) -> torch.Tensor:
    """UMT5's is a unigram model. Gemma's `merges_pairs`."""
    messages = importlib.import_module("sentencepiece.sentencepiece_model_pb2")  # Few workflows need protobuf.
    tokens, kinds, scores = _lists(field, tokens=str, token_type=int, scores=float)
    model = messages.ModelProto()
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    normalizer.add_dummy_prefix = bool(field("tokenizer.ggml.add_space_prefix"))
    normalizer.remove_extra_whitespaces = bool(field("tokenizer.ggml.remove_extra_whitespaces"))
    trainer.vocab_size, trainer.byte_fallback = len(tokens), _BYTE in kinds
    if merges_pairs:
        trainer.MergeFrom(messages.TrainerSpec(model_type="BPE", **_GEMMAS_CONTROLS))
    for token, kind, score in zip(tokens, kinds, scores, strict=True):
        piece, own_kind = _as_gemma_had_it(token, kind) if merges_pairs else (token, kind)
        if not _UNKNOWN - 1 <= own_kind <= _BYTE:
            raise UnusableError(f"is damaged: its tokenizer has a token of the unknown kind {own_kind}")
        model.pieces.add(piece=piece, score=score, type=own_kind)
    return _as_tensor(model.SerializeToString())


def tekken_model(field: Field) -> torch.Tensor:
    """Mistral's."""
    tokens, kinds = _lists(field, tokens=str, token_type=int)
    # GPT-2 spells each byte as a printable character: as itself if it can, and else from U+0100 on.
    unprintable = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
    to_bytes = {0x100 + index: byte for index, byte in enumerate(unprintable)}
    special, ordinary = [], list[dict[str, Any]]()
    for index, (token, kind) in enumerate(zip(tokens, kinds, strict=True)):
        if kind == _CONTROL:
            special.append({"rank": index, "token_str": token})
        else:
            spelt = token.translate(to_bytes).encode("latin-1", errors="replace")
            ordinary.append({"rank": len(ordinary), "token_bytes": base64.b64encode(spelt).decode()})
    tekken = {"config": {"default_vocab_size": len(tokens)}, "vocab": ordinary, "special_tokens": special}
    return _as_tensor(json.dumps(tekken).encode())


def _as_gemma_had_it(token: str, kind: int) -> tuple[str, int]:
    """llama.cpp makes all special tokens controls, which no text can spell, and writes added ones with real spaces."""
    if token == "<unk>":
        return token, _UNKNOWN
    if kind in (_CONTROL, _USER_DEFINED) and token not in _GEMMAS_CONTROLS.values():
        return token.replace(" ", _SPACE), _USER_DEFINED
    return token, kind


def _lists(field: Field, **types: type) -> list[list[Any]]:
    lists = [field(f"tokenizer.ggml.{name}") for name in types]
    for each, (name, wanted) in zip(lists, types.items(), strict=True):
        if not (isinstance(each, list) and each and type(each[0]) is wanted and len(each) == len(lists[0])):
            raise UnusableError(f"lacks the tokenizer that ComfyUI needs: tokenizer.ggml.{name} is missing or damaged")
    return lists


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
