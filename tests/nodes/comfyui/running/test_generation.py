"""Encoders that generate: MiniMax Music 3 does so inside its encoding, and stock replays its blocks as CUDA graphs."""

from types import SimpleNamespace

import comfy.model_prefetch
import comfy.sd
import comfy.text_encoders.ace15
import comfy.text_encoders.llama
import pytest
import torch
from comfy_support import DEVICE, at_residency, report, tensors, with_budget, with_priority
from core_support import needs_gpu

from spillway.nodes.comfyui.running import generation
from spillway.nodes.comfyui.running.compiler import forbid_graphs
from spillway.nodes.comfyui.running.job import MANY_PASSES
from spillway.nodes.comfyui.running.model import held_model
from spillway.offload_core.vram.arbiter import LIMIT_VARIABLE
from testbed import checkpoints, companions

WIDTH = 1024 if DEVICE.type == "cuda" else 64
MUSIC = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": 3, "audio_num_codebooks": 3}
MUSIC |= {"num_attention_heads": 4, "num_key_value_heads": 2}
MUSIC |= {"decoder_num_heads": 2, "decoder_intermediate_size": 2 * WIDTH, "decoder_num_layers": 1}
SONG = {"minimax_music3": [[(token, 1.0) for token in range(8)]], "max_audio_frames": 6}
SONG |= {"seed": 1, "cfg_scale": 1.5, "top_k": 50}
QWEN = {"hidden_size": 1024, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 256}
TOKENS = {"qwen3_06b": [[(token, 1.0) for token in (5, 160, 77)]], "t5xxl": [[(1, 1.0)]]}


@pytest.fixture
def music():
    encoder = pytest.importorskip("comfy.text_encoders.minimax_music", reason="needs ComfyUI 0.33 or later")
    shapes = encoder.MiniMaxMusic3TEModel("meta", None, {"custom_operations": companions.EagerOps}, MUSIC).state_dict()
    unpruned = ("model.embed_tokens.weight", "model.lm_head.weight")
    shapes = {name: each.shape for name, each in shapes.items() if name not in unpruned}
    target = SimpleNamespace(
        params={"projection_config": MUSIC}, clip=encoder.MiniMaxMusic3TEModel, tokenizer=lambda **_: None
    )
    with torch.inference_mode():
        weights = {name: each.cpu() for name, each in checkpoints.random_weights(shapes, torch.bfloat16)}
        return comfy.sd.CLIP(target, state_dict=[weights], model_options={"initial_device": "cpu"})


def song(clip):
    """ComfyUI drops its graphs after each node."""
    with torch.inference_mode():
        result = clip.encode_from_tokens(SONG)
    comfy.model_prefetch.cleanup_prefetch_queues()
    return result


def test_music_equals_stock_while_it_streams_and_counts_as_many_passes(music):
    expected, ours = song(music), at_residency(with_budget(music), 0)
    assert torch.equal(song(ours), expected)
    assert report(ours).streamed_bytes_per_step > 0
    assert ours.patcher.offloaded.passes.in_that_job == MANY_PASSES
    assert torch.equal(song(music), expected)


def test_no_block_keeps_the_handle_that_stock_captures_a_graph_by(music):
    network = music.cond_stage_model.model
    forbid_graphs(music.cond_stage_model)
    assert [block._v_block for block in (network.audio_decoder, *network.layers)] == [None] * 4


@needs_gpu
def test_with_dynamic_vram_music_that_fits_is_made_by_stock(music):
    expected, ours = song(music), with_budget(music)
    assert torch.equal(song(ours), expected)
    assert (held_model(music.cond_stage_model) is None) == music.patcher.is_dynamic()


@pytest.mark.thorough
def test_ace_steps_tokens_say_whether_it_generates():
    tokenizer = comfy.text_encoders.ace15.ACE15Tokenizer()
    for generates in (False, True):
        tokens = tokenizer.tokenize_with_weights("a waltz", generate_audio_codes=generates)
        assert generation.encoding_generates(tokens) is generates
    assert not generation.encoding_generates(TOKENS)


def test_what_stock_replays_as_graphs_is_left_to_it_while_it_fits_and_nothing_is_set(models, monkeypatch):
    def text(clip):
        return clip.generate(TOKENS, max_length=4, do_sample=False)

    def patched(clip):
        shapes = {"lora_up.weight": (1024, 4), "lora_down.weight": (4, 64)}
        lora = tensors("text_encoders.qwen3_06b.transformer.model.layers.0.mlp.down_proj", shapes, scale=3)
        return comfy.sd.load_lora_for_models(None, clip, lora, 0, 1.0)[1]

    monkeypatch.setattr(generation, "replays_graphs", lambda stock: True)  # No CPU does.
    model = comfy.text_encoders.llama.Qwen3_06B(QWEN, torch.bfloat16, "meta", companions.EagerOps)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    path = models.write("one-layer-qwen", checkpoints.random_weights(shapes, torch.bfloat16))
    with torch.inference_mode():
        stock = comfy.sd.load_clip([str(path)], model_options={"qwen3_06b_model_config": QWEN})
        # With dynamic VRAM, stock rounds a patched weight after its first use, so one clone does both.
        plain, expected, encoded = text(stock), text(same := patched(stock)), same.encode_from_tokens(TOKENS)
        assert plain != expected
        ours, module = patched(with_budget(stock)), stock.cond_stage_model
        assert text(with_priority(ours, priority="high")) == expected and held_model(module)
        ours.encode_from_tokens(TOKENS)
        assert held_model(module)
        assert text(ours) == expected and not held_model(module)
        assert torch.equal(ours.encode_from_tokens(TOKENS), encoded) and not held_model(module)
        assert text(stock) == plain
        monkeypatch.setenv(LIMIT_VARIABLE, "12 MB")
        assert not generation.is_left_to_stock(ours.patcher, stock.patcher, generates=True)
