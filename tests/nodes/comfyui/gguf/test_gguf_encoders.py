"""Text encoders in llama.cpp's layout, against the stock loader on the same values and against ComfyUI-GGUF."""

import base64
import functools
import io
import itertools
import json
import shutil
from typing import Any, NamedTuple

import comfy.sd
import pytest
import sentencepiece
import torch
from comfy.text_encoders import llama, qwen_vl
from comfy_support import HALF, SMALL_CLIP, at_residency, encode, report, tensors, with_budget
from gguf_support import REAL_PACK, load_clip_by_peer, values_of
from sentencepiece import sentencepiece_model_pb2

from spillway.nodes.comfyui.gguf.encoders import text_encoders_in
from spillway.nodes.comfyui.loading.loaders import load_clip_with_offload
from spillway.offload_core import CheckpointError
from spillway.offload_core.files.gguf_file import GgufTensor
from testbed import checkpoints, companions, gguf_files

TEXT = "a quiet weir,  at dusk é\n堰"
DECODER = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 3, "vocab_size": 512}
T5 = {"d_model": 256, "d_ff": 256, "num_heads": 4, "num_layers": 2, "dense_act_fn": "gelu_pytorch_tanh"}
TOWER = {"hidden_size": 128, "intermediate_size": 256, "num_heads": 2, "num_layers": 1}


class Encoder(NamedTuple):
    architecture: str
    name: str  # ComfyUI's.
    model_class: Any
    config: dict


ENCODERS = {
    "t5": Encoder("t5encoder", "t5base", None, T5 | {"is_gated_act": True}),
    "older t5": Encoder("t5", "t5base", None, T5),
    "llama": Encoder("llama", "llama", llama.Llama2, DECODER | {"vocab_size": 128320, "num_hidden_layers": 1}),
    "qwen3": Encoder("qwen3", "qwen3_06b", llama.Qwen3_06B, DECODER | {"hidden_size": 1024, "num_hidden_layers": 1}),
    "gemma2": Encoder("gemma2", "gemma2_2b", llama.Gemma2_2B, DECODER),
    "gemma3": Encoder("gemma3", "gemma3_4b", llama.Gemma3_4B, DECODER),
    "qwen2vl": Encoder(
        "qwen2vl", "qwen25_7b", llama.Qwen25_7BVLI, DECODER | {"vocab_size": 152064, "num_hidden_layers": 1}
    ),
}


@pytest.fixture(autouse=True)
def small_tower(monkeypatch):
    """ComfyUI has no setting for its size."""
    whole = qwen_vl.Qwen2VLVisionTransformer
    monkeypatch.setattr(qwen_vl, "Qwen2VLVisionTransformer", lambda **given: whole(**given | TOWER))


@functools.cache
def trained_tokenizer(kind):
    lines = [" ".join(each) for each in itertools.permutations(["a", "quiet", "weir,", "at", "dusk"])]
    gemmas = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "eos_piece": "<eos>", "bos_piece": "<bos>"}
    gemmas |= {"add_dummy_prefix": False, "remove_extra_whitespaces": False, "user_defined_symbols": ["\n", "▁▁"]}
    sentencepiece.SentencePieceTrainer.train(
        **{"sentence_iterator": iter(lines), "model_writer": (model := io.BytesIO()), "model_type": kind},
        **{"vocab_size": 300, "hard_vocab_limit": False, "byte_fallback": True, "normalization_rule_name": "identity"},
        **{"minloglevel": 2} | (gemmas if kind == "bpe" else {}),
    )
    return model.getvalue()


def fields_of(tokenizer):
    model = sentencepiece_model_pb2.ModelProto.FromString(tokenizer)
    fields = {
        "tokens": [each.piece.replace("▁▁", "  ") for each in model.pieces],
        "scores": [each.score for each in model.pieces],
        "token_type": [each.type for each in model.pieces],
        "add_space_prefix": model.normalizer_spec.add_dummy_prefix,
        "remove_extra_whitespaces": model.normalizer_spec.remove_extra_whitespaces,
    }
    return {f"tokenizer.ggml.{name}": value for name, value in fields.items()}


def floats(values, kind="F32"):
    data = values.to(gguf_files.PLAIN_KINDS[kind]).contiguous()
    return GgufTensor(kind, tuple(values.shape), data.flatten().view(torch.uint8))


def as_llama_cpp_stores(name, stored, architecture):
    if architecture.startswith("gemma") and name.endswith("norm.weight"):
        return floats(values_of(*stored) + 1)
    if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
        halves = stored.data.view(stored.shape[0] // 128, 2, 64, -1)
        return stored._replace(data=halves.transpose(1, 2).flatten())
    return stored


def tower_of(visual):
    patches, qkv = values_of(*visual.pop("visual.patch_embed.proj.weight")), "visual.blocks.0.attn.qkv"
    tower = {"v.patch_embd.weight": floats(patches[:, :, 0]), "v.patch_embd.weight.1": floats(patches[:, :, 1])}
    for role in ("weight", "bias"):
        thirds = zip("qkv", values_of(*visual.pop(f"{qkv}.{role}")).chunk(3), strict=True)
        tower |= {f"v.blk.0.attn_{name}.{role}": floats(third) for name, third in thirds}
    return tower | {renamed: visual[name] for name, renamed in gguf_files.llama_cpp_names(visual, "clip").items()}


class Files(NamedTuple):
    gguf: Any
    decoded: Any
    original_names: dict
    options: dict


@functools.cache
def files(models, case, table="Q4_0"):
    architecture, name, model_class, config = ENCODERS[case]
    if model_class is None:
        shapes = companions.t5_shapes("base", **config)
    else:
        model = model_class(config, torch.float16, "meta", companions.EagerOps)
        shapes = {key: each.shape for key, each in model.state_dict().items()}
    kinds, fields = itertools.cycle(["Q4_K", "Q6_K", "Q5_K", "Q8_0"]), {}

    def kind_of(key, shape):
        is_linear = len(shape) == 2 and not shape[1] % 256 and "visual" not in key
        return table if key.endswith(("shared.weight", "embed_tokens.weight")) else next(kinds) if is_linear else "F16"

    stored = dict(gguf_files.random_stored(shapes, kind_of))
    # Values that fp16 holds, with 1 added too.
    stored |= {
        key: floats(values_of(*each).mul(256).round() / 256) for key, each in stored.items() if len(each.shape) < 2
    }
    decoded = {key: values_of(*each).half() for key, each in stored.items()}
    if architecture.startswith("gemma"):
        fields = fields_of(trained_tokenizer("bpe"))
        decoded["spiece_model"] = torch.frombuffer(bytearray(trained_tokenizer("bpe")), dtype=torch.uint8)
    if architecture == "llama":
        fields = {"llama.attention.head_count": 32, "llama.attention.head_count_kv": 8}
    folder = models.folder / f"{case} {table}"
    if visual := {key: stored.pop(key) for key in [*stored] if key.startswith("visual.")}:
        gguf_files.write(
            folder / "Encoder-mmproj-F16.gguf", tower_of(visual).items(), "clip", {"general.type": "mmproj"}
        )
    names = gguf_files.llama_cpp_names(stored, architecture)
    assert names.keys() == stored.keys()
    renamed = [(names[key], as_llama_cpp_stores(key, each, architecture)) for key, each in stored.items()]
    return Files(
        gguf_files.write(folder / "Encoder-Q4_K_M.gguf", renamed, architecture, fields),
        checkpoints.write(folder / "decoded.safetensors", decoded.items()),
        {renamed: key for key, renamed in names.items()},
        {f"{name}_model_config": config, "model_config": dict(SMALL_CLIP)},
    )


def ours(*paths, options=None, **settings):
    with torch.inference_mode():
        return load_clip_with_offload([str(path) for path in paths], options=options, **settings)


def stock(*paths, options, **settings):
    with torch.inference_mode():
        return comfy.sd.load_clip([str(path) for path in paths], model_options=options, **settings)


def encoded(clip, case):
    picture = {"images": [torch.linspace(0, 1, 56 * 56 * 3).view(1, 56, 56, 3)]} if case == "qwen2vl" else {}
    few = {"qwen3_06b": [[(token, 1.0) for token in (5, 500, 77, 5)]], "t5xxl": [[(1, 1.0)]]}
    tokens = few if case == "qwen3" else clip.tokenize(TEXT, **picture)
    with torch.inference_mode():
        if case == "llama":  # Alone it is HiDream's, whose first result is zeros.
            result = clip.encode_from_tokens(tokens, return_dict=True)["conditioning_llama3"]
        else:
            result = clip.encode_from_tokens(tokens)
    assert result.std() > 0
    return result


@pytest.mark.parametrize("case", ENCODERS)
def test_it_equals_the_stock_loader_on_its_decoded_values(models, case):
    made = files(models, case)
    expected, clip = encoded(stock(made.decoded, options=made.options), case), ours(made.gguf, options=made.options)
    for share in HALF:
        assert torch.equal(encoded(at_residency(clip, share), case), expected)
    assert report(clip).weight_bytes + report(clip).table_bytes < 0.7 * made.decoded.stat().st_size


@pytest.mark.skipif(not REAL_PACK, reason="needs COMFYUI_GGUF_PATH")
@pytest.mark.parametrize("case", ["t5", "llama", "qwen3", "qwen2vl"])
def test_it_equals_the_real_peer(models, case):
    made = files(models, case)
    expected = encoded(peer := load_clip_by_peer(made.gguf, None, made.options), case)
    assert torch.equal(encoded(ours(made.gguf, options=made.options), case), expected)
    assert torch.equal(encoded(with_budget(peer), case), expected)


def test_a_quantized_table_gives_only_the_prompts_rows(models):
    made = files(models, "t5")
    encode(clip := ours(made.gguf, options=made.options))
    assert (
        report(clip).table_bytes == 32128 * 256 * 18 // 32 > report(clip).peak_vram_bytes - report(clip).minimum_bytes
    )
    assert report(clip).private_ram_bytes == 0


def test_a_lora_and_the_peers_own_encoder_under_a_budget(models):
    made = files(models, "t5", "F16")
    layer = "text_encoders.t5base.transformer.encoder.block.1.layer.1.DenseReluDense.wo"
    lora = tensors(layer, {"lora_up.weight": (256, 4), "lora_down.weight": (4, 256)})
    peer = load_clip_by_peer(made.gguf, made.original_names, made.options)
    plain = encode(peer)
    with torch.inference_mode():
        peer, own = (
            comfy.sd.load_lora_for_models(None, each, lora, 0, 1.0)[1]
            for each in (peer, ours(made.gguf, options=made.options))
        )
    assert not torch.equal(expected := encode(peer), plain)
    assert torch.equal(encode(own), expected)
    assert torch.equal(encode(at_residency(budgeted := with_budget(peer), 0)), expected)
    assert report(budgeted).steps == 1
    assert torch.equal(encode(peer), expected)


def test_gguf_and_safetensors_mix_in_one_loader(models):
    made = files(models, "llama")
    settings = {"options": made.options, "clip_type": comfy.sd.CLIPType.HIDREAM}
    with torch.inference_mode():
        results = [
            clip.encode_from_tokens(clip.tokenize(TEXT), return_dict=True)
            for clip in (ours(models.clip(), made.gguf, **settings), stock(models.clip(), made.decoded, **settings))
        ]
    for key in ("pooled_output", "conditioning_llama3"):
        assert results[0][key].std() > 0
        assert torch.equal(results[0][key], results[1][key])


def table_alone(path, architecture, rows, fields):
    table = gguf_files.random_stored({"token_embd.weight": (rows, 32)}, lambda *_: "Q4_0")
    return text_encoders_in([gguf_files.write(path, table, architecture, fields)])[path]


def test_umt5s_tokenizer_is_rebuilt(tmp_path):
    state = table_alone(tmp_path / "umt5.gguf", "t5encoder", 256384, fields_of(trained_tokenizer("unigram")))
    rebuilt, original = (
        sentencepiece.SentencePieceProcessor(model_proto=each, add_eos=True)
        for each in (state["spiece_model"].numpy().tobytes(), trained_tokenizer("unigram"))
    )
    assert rebuilt.encode(TEXT) == original.encode(TEXT)


def test_mistrals_tokenizer_is_rebuilt(tmp_path):
    spelt = [chr(byte) for byte in (*range(33, 127), *range(161, 173), *range(174, 256))]
    tokens = ["<unk>", "<s>", "[INST]", *spelt, *map(chr, range(256, 324)), "at", "Ġat", "Ã©"]
    fields = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": [3] * 3 + [1] * (len(tokens) - 3)}
    state = table_alone(tmp_path / "mistral.gguf", "llama", 131072, fields)
    # ComfyUI's reader of this JSON does not work with every version of transformers.
    tekken = json.loads(state["tekken_model"].numpy().tobytes())
    assert tekken["config"]["default_vocab_size"] == len(tokens)
    assert tekken["special_tokens"][2] == {"rank": 2, "token_str": "[INST]"}
    ranked = {each["rank"]: base64.b64decode(each["token_bytes"]) for each in tekken["vocab"]}
    assert sorted(ranked[rank] for rank in range(256)) == [bytes([byte]) for byte in range(256)]
    assert [ranked[tokens.index(each) - 3] for each in ("Ã©", "Ġat", "Ċ")] == ["é".encode(), b" at", b"\n"]


@pytest.mark.parametrize(
    ("architecture", "cause"), [("gemma3", "lacks the tokenizer"), ("mamba", "of the kind 'mamba', whose layout")]
)
def test_a_language_model_that_cannot_serve_is_refused(tmp_path, architecture, cause):
    with pytest.raises(CheckpointError, match=rf"model\.gguf .*{cause}"):
        table_alone(tmp_path / "model.gguf", architecture, 8, {})


def test_the_vision_tower_is_found_by_name_or_chosen(models, tmp_path):
    published = files(models, "qwen2vl").gguf
    encoder = shutil.copy(published, tmp_path / "Qwen2.5-VL-7B-UD-Q4_K_XL.gguf")
    tower = shutil.copy(published.with_name("Encoder-mmproj-F16.gguf"), tmp_path / "mmproj-gemma-3-f16.gguf")
    with pytest.raises(CheckpointError, match=r"Q4_K_XL\.gguf needs its vision tower"):
        text_encoders_in([encoder])
    with pytest.raises(CheckpointError, match=r"f16\.gguf is a vision tower"):
        text_encoders_in([tower])
    assert "visual.merger.ln_q.weight" in text_encoders_in([tower, encoder])[encoder]
    for name in ("mmproj-BF16.gguf", "mmproj-qwen2.5_vl_7b-Q8_0.GGUF", "Qwen2.5-VL-7B-mmproj-F16.gguf"):
        tower = tower.rename(tmp_path / name)
        assert "visual.merger.ln_q.weight" in text_encoders_in([encoder])[encoder]
