"""Text encoders under the engine, against the stock loader."""

import itertools

import comfy.memory_management
import comfy.model_management
import comfy.model_patcher
import comfy.sd
import comfy.text_encoders.llama
import nodes
import pytest
import safetensors.torch
import torch
from comfy.quant_ops import QuantizedTensor
from comfy_support import (
    CLIP_LAYER,
    DEVICE,
    EVERY_SHARE,
    HALF,
    SMALL_CLIP,
    TOKEN_TABLE,
    at_residency,
    encode,
    load_our_clip,
    load_stock_clip,
    report,
    tensors,
    with_budget,
    with_priority,
)
from core_support import count_copies

from spillway.nodes.comfyui.choices import clip_types
from spillway.nodes.comfyui.loading.loaders import clip_type_named, load_clip_with_offload
from spillway.nodes.comfyui.running.patcher import SpillwayPatcher
from spillway.offload_core import BudgetTooSmallError, CheckpointError
from spillway.offload_core.files.checkpoint import open_checkpoint
from spillway.offload_core.model import oversized
from spillway.offload_core.ram.locked_pages import locked_by_all_models
from testbed import checkpoints, companions

WIDTH = SMALL_CLIP["hidden_size"]
TABLE_BYTES = 49408 * WIDTH * 2
QWEN = {"hidden_size": 1024, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 16384}
QWEN_TABLE = "qwen3_06b.transformer.model.embed_tokens.weight"
TOKENS = {"qwen3_06b": [[(token, 1.0) for token in (5, 16000, 77, 5, 9)]], "t5xxl": [[(1, 1.0)]]}


@pytest.fixture(scope="module")
def expected(models):
    return encode(load_stock_clip(models.clip()))


def patched(clip, layer, rows):
    lora = tensors(
        f"text_encoders.clip_l.transformer.{layer}", {"lora_up.weight": (rows, 4), "lora_down.weight": (4, WIDTH)}
    )
    with torch.inference_mode():
        return comfy.sd.load_lora_for_models(None, clip, lora, 0, 1.0)[1]


@pytest.mark.parametrize("stored_as", ["fp16", "bf16", "fp32", "fp8"])
def test_each_type_equals_stock_at_any_residency(models, stored_as):
    stock, ours = encode(load_stock_clip(models.clip(stored_as))), load_our_clip(models.clip(stored_as))
    for share in EVERY_SHARE if stored_as == "fp16" else HALF:
        assert torch.equal(encode(at_residency(ours, share)), stock)
        assert report(ours).peak_vram_bytes <= report(ours).budget_bytes
        assert (report(ours).streamed_bytes_per_step > 0) == (share < 1)


def test_on_the_cpu_beside_dynamic_vram_it_stays_in_its_file_and_equals_stock(models, monkeypatch):
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True)  # ComfyUI then builds its layers lazily.
    path, host = models.clip("fp32"), torch.device("cpu")
    options = {"model_config": dict(SMALL_CLIP), "load_device": host}
    stock = comfy.sd.load_text_encoder_state_dicts([safetensors.torch.load_file(path)], model_options=options)
    ours = load_our_clip(path, device=host)
    assert torch.equal(encode(ours), encode(stock))
    assert report(ours).private_ram_bytes == 0


def test_with_dynamic_vram_positions_are_read_in_the_files_type_and_looked_up_in_the_models(models, monkeypatch):
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True)
    monkeypatch.setattr(comfy.model_patcher.ModelPatcher, "is_dynamic", lambda self: type(self) is not SpillwayPatcher)
    ours = load_our_clip(models.clip("fp32"))
    encode(ours)
    stored = open_checkpoint(models.clip("fp32")).tensors["text_model.embeddings.position_embedding.weight"]
    layer, rows = ours.cond_stage_model.clip_l.transformer.text_model.embeddings.position_embedding, torch.arange(77)
    assert torch.equal(layer.weight.to(DEVICE).cpu(), stored)
    assert torch.equal(layer(rows.to(DEVICE), out_dtype=torch.float32).cpu(), stored.half().float())
    assert layer(rows.to(DEVICE)).dtype == torch.float16


def test_the_token_table_never_crosses_the_link(models, expected, monkeypatch):
    ours, copies = load_our_clip(models.clip()), count_copies(monkeypatch, DEVICE)
    monkeypatch.setattr(ours.patcher.offloaded.handle._engine.parameters.tables_on_host[0], "read", None)
    assert torch.equal(encode(ours), expected)
    assert report(ours).table_bytes == TABLE_BYTES
    assert 0 < sum(copies) < report(ours).peak_vram_bytes < TABLE_BYTES


@pytest.mark.parametrize("quant_format", ["float8_e4m3fn", "int8_tensorwise"])
def test_a_quantized_encoder_with_a_quantized_table(models, quant_format):
    weights = checkpoints.random_weights(qwen_shapes(), torch.bfloat16)
    quantized = checkpoints.quantized(weights, quant_format, lambda name, shape: len(shape) == 2)
    stock, ours = both_qwens(models.write(f"qwen-{quant_format}", quantized))
    assert isinstance(ours.patcher.offloaded.controls.stored()[QWEN_TABLE].tensor, QuantizedTensor)
    with torch.inference_mode():
        assert torch.equal(at_residency(ours, 0.3).encode_from_tokens(TOKENS), stock.encode_from_tokens(TOKENS))
    assert report(ours).table_bytes >= 16384 * 1024


def qwen_shapes():
    model = comfy.text_encoders.llama.Qwen3_06B(QWEN, torch.bfloat16, "meta", companions.EagerOps)
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def both_qwens(path):
    options = {"qwen3_06b_model_config": QWEN}
    with torch.inference_mode():
        return comfy.sd.load_clip([str(path)], model_options=options), load_clip_with_offload(
            [str(path)], options=options
        )


def runs_out_after_one_pass():
    passes = itertools.count()

    def hook(*_):
        if next(passes):
            raise torch.OutOfMemoryError

    return hook


def test_generating_text_holds_the_tied_table_within_the_budget(models):
    stock, ours = both_qwens(models.write("qwen", checkpoints.random_weights(qwen_shapes(), torch.bfloat16)))
    least, settings = at_residency(ours, 0), {"max_length": 4, "seed": 1}
    with torch.inference_mode():
        with pytest.raises(BudgetTooSmallError) as refusal:
            least.generate(TOKENS, **settings)
        enough = with_budget(ours, vram=refusal.value.minimum_bytes)
        assert enough.generate(TOKENS, **settings) == stock.generate(TOKENS, **settings)
        assert 16384 * 1024 * 2 < report(ours).peak_vram_bytes <= report(ours).budget_bytes
        hook = ours.cond_stage_model.qwen3_06b.transformer.model.norm.register_forward_hook(runs_out_after_one_pass())
        with pytest.raises(torch.OutOfMemoryError, match="smallest budget"):
            ours.generate(TOKENS, **settings)
        hook.remove()
        assert torch.equal(least.encode_from_tokens(TOKENS), stock.encode_from_tokens(TOKENS))
    assert report(ours).peak_vram_bytes <= report(ours).budget_bytes < refusal.value.minimum_bytes


@pytest.mark.parametrize(("layer", "rows"), [(CLIP_LAYER, 1024), (TOKEN_TABLE, 49408)])
def test_a_lora_has_one_result_and_leaves_the_base_alone(models, expected, layer, rows):
    base = load_our_clip(models.clip())
    results = [encode(at_residency(patched(base, layer, rows), share)) for share in (0, 2)]
    assert report(base).table_bytes == (0 if layer == TOKEN_TABLE else TABLE_BYTES)
    stock = encode(patched(load_stock_clip(models.clip()), layer, rows))
    assert torch.equal(*results)
    # With dynamic VRAM, stock's first use of a patched weight skips the rounding of its later ones.
    assert (results[0] - stock).norm() <= (0 if DEVICE.type == "cpu" else 0.01) * (expected - stock).norm()
    assert not torch.equal(stock, expected)
    assert torch.equal(encode(base), expected)
    assert report(base).table_bytes == TABLE_BYTES


def test_a_weight_wrapper_sees_the_whole_table(models):
    def wrapped(clip):
        clip = clip.clone()
        clip.patcher.add_weight_wrapper(f"clip_l.transformer.{TOKEN_TABLE}.weight", lambda weight: weight.roll(1, 0))
        return clip

    assert torch.equal(encode(wrapped(load_our_clip(models.clip()))), encode(wrapped(load_stock_clip(models.clip()))))


@pytest.mark.parametrize(("weights", "most_error"), [("lossless", 0), ("int8", 0.03), ("int4", 0.35)])
def test_the_encodings(models, weights, most_error):
    plain, encoded = (load_our_clip(models.clip("bf16"), weights=each) for each in ("as stored", weights))
    exact, result = encode(plain), encode(at_residency(encoded, 0.3))
    assert (result - exact).norm() <= most_error * exact.norm()
    assert torch.equal(result, exact) == (weights == "lossless")
    assert report(encoded).weight_bytes < 0.9 * report(plain).weight_bytes


def test_clip_skip_and_settings_survive_a_clone(models):
    ours, stock = with_priority(load_our_clip(models.clip()), after_use="free vram"), load_stock_clip(models.clip())
    ours, stock = ours.clone(), stock.clone()
    for clip in (ours, stock):
        clip.clip_layer(-2)
    assert torch.equal(encode(ours), encode(stock))
    assert (report(ours).steps, report(ours).held_bytes) == (1, 0)


def test_a_copy_for_another_device_runs_on_its_own_engine(models):
    ours = load_our_clip(models.clip())
    elsewhere = ours.clone()
    elsewhere.patcher = ours.patcher.deepclone_multigpu(torch.device("cpu", 0))  # As that node does for a second GPU.
    assert torch.equal(encode(elsewhere), encode(load_our_clip(models.clip(), device=torch.device("cpu"))))
    assert (report(elsewhere).steps, report(ours).steps) == (1, 0)


def test_out_of_memory_in_an_encoder_is_retried(models, expected):
    def needs_room(*_):
        if report(ours).held_bytes > report(ours).weight_bytes // 2:
            raise torch.OutOfMemoryError

    ours = load_our_clip(models.clip())
    ours.cond_stage_model.clip_l.transformer.text_model.final_layer_norm.register_forward_hook(needs_room)
    assert torch.equal(encode(ours), expected)


def test_a_sharded_encoder_chosen_by_its_shards(models, expected, tmp_path):
    checkpoints.write_shards(tmp_path, "model", open_checkpoint(models.clip()).tensors, 2)
    paths = sorted(str(path) for path in tmp_path.glob("*.safetensors"))
    assert torch.equal(encode(load_clip_with_offload(paths, options={"model_config": dict(SMALL_CLIP)})), expected)


def test_every_stock_type_is_offered():
    for loader in (nodes.CLIPLoader, nodes.DualCLIPLoader):
        assert set(loader.INPUT_TYPES()["required"]["type"][0]) <= set(clip_types())
    assert {clip_type_named(name) for name in clip_types()} == set(comfy.sd.CLIPType)


def test_a_file_that_is_no_text_encoder_is_refused_by_name(models):
    with pytest.raises(CheckpointError, match=r"bf16\.safetensors lacks \d+% of the weights"):
        load_our_clip(models.flux())
    with pytest.raises(CheckpointError, match=r"(?s)clip-fp16\.safetensors is not a text encoder.*size mismatch"):
        load_clip_with_offload([str(models.clip())])


@pytest.fixture
def table_counts_as_huge(monkeypatch):
    monkeypatch.setattr(oversized, "SMALLEST_OVERSIZED", 16384 * 1024 * 2)


@pytest.mark.thorough
@pytest.mark.usefixtures("table_counts_as_huge")
def test_a_table_that_exceeds_the_budget_generates_from_ram(models):
    stock, ours = both_qwens(models.write("qwen", checkpoints.random_weights(qwen_shapes(), torch.bfloat16)))
    least, settings, locked = at_residency(ours, 0), {"max_length": 4, "seed": 1}, []
    norm = ours.cond_stage_model.qwen3_06b.transformer.model.norm
    norm.register_forward_hook(lambda *_: locked.append(locked_by_all_models()))
    with torch.inference_mode():
        expected = stock.generate(TOKENS, **settings)
        for model in (least, ours, least):
            assert model.generate(TOKENS, **settings) == expected
            assert (report(ours).peak_vram_bytes < 16384 * 1024 * 2) == (model is least)
            assert report(ours).peak_vram_bytes <= report(ours).budget_bytes
        assert locked[-1] - locked_by_all_models() >= 16384 * 1024 * 2
        assert torch.equal(least.encode_from_tokens(TOKENS), stock.encode_from_tokens(TOKENS))
        with pytest.raises(ValueError, match=r"ram: 16\.0 MB is too little .*embed_tokens"):
            with_budget(ours, vram=report(ours).budget_bytes, ram="16 MB").generate(TOKENS, **settings)


@pytest.mark.parametrize("stored_as", ["fp16", "fp32"])
def test_linears_that_exceed_the_budget_are_read_from_ram_unless_a_lora_changes_them(models, monkeypatch, stored_as):
    monkeypatch.setattr(oversized, "SMALLEST_OVERSIZED", 1024 * WIDTH * 2)
    monkeypatch.setattr(oversized, "_VALUES_CAST_AT_ONCE", 1000)
    plain = load_stock_clip(models.clip(stored_as))
    with torch.inference_mode():
        plain.cond_stage_model.requires_grad_(True)  # As LTX-2's projection is left.
    stock, ours = encode(plain), with_budget(plain)
    too_little = with_budget(ours, vram=report(at_residency(ours, 0)).minimum_bytes - 1)
    on_device = report(ours).weight_bytes
    assert torch.equal(encode(too_little), stock)
    assert report(ours).peak_vram_bytes <= report(ours).budget_bytes
    assert report(ours).weight_bytes <= on_device - 8 * 1024 * WIDTH * 2
    with pytest.raises(BudgetTooSmallError):
        encode(patched(too_little, CLIP_LAYER, 1024))
    assert torch.equal(encode(ours), stock)
    assert report(ours).weight_bytes == on_device


def test_a_refused_vram_leaves_the_earlier_ram_budget(models, expected):
    ours = with_budget(load_our_clip(models.clip()), ram="200 MB")
    assert torch.equal(encode(ours), expected)
    before = report(ours).ram_budget_bytes
    with pytest.raises(BudgetTooSmallError):
        encode(with_budget(ours, vram="1 MB", ram="100 MB"))
    assert report(ours).ram_budget_bytes == before


@pytest.mark.thorough
def test_no_float32_copy_is_counted_for_an_output_layer_that_runs_in_bf16(models, monkeypatch):
    monkeypatch.setattr(comfy.model_management, "should_use_bf16", lambda *args, **kwargs: True)
    stock, ours = both_qwens(models.write("qwen", checkpoints.random_weights(qwen_shapes(), torch.bfloat16)))
    budgeted = with_budget(ours, vram=report(at_residency(ours, 0)).minimum_bytes + 16384 * 1024 * 2)
    with torch.inference_mode():
        assert budgeted.generate(TOKENS, max_length=4, seed=1) == stock.generate(TOKENS, max_length=4, seed=1)
    assert report(ours).table_bytes == 0
