"""torch.compile, before and after our nodes. Without a GPU its graphs are run by torch's own ops."""

import pytest
import torch
from comfy.ldm.modules.attention import attention_pytorch
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_extras.nodes_torch_compile import TorchCompileModel, skip_torch_compile_dict
from comfy_support import (
    DEVICE,
    at_residency,
    load_ours,
    load_stock,
    load_stock_vae,
    report,
    sample,
    with_budget,
    with_lora,
)
from gguf_support import flux_gguf

from spillway.offload_core.encodings import eight_bit

BLOCKS = [f"diffusion_model.{kind}_blocks.{index}" for kind in ("double", "single") for index in range(2)]


@pytest.fixture
def backend(monkeypatch):
    """It keeps the graphs that it was given."""

    def compile_graph(graph, inputs, **_):
        compile_graph.graphs.append(graph)
        return torch._inductor.compile(graph, inputs) if DEVICE.type == "cuda" else graph

    compile_graph.graphs = []
    monkeypatch.setattr(eight_bit, "FEWEST_ROWS", 17)
    yield compile_graph
    torch.compiler.reset()


def with_attention(model, gain=1.0):
    """As SageAttention's node does. What ComfyUI chooses on the CPU cannot be traced."""
    (model := model.clone()).model_options["transformer_options"]["optimized_attention_override"] = (
        lambda _, *args, **options: gain * attention_pytorch.__wrapped__(*args, **options)
    )
    return model


def by_block(model, backend):
    """As KJNodes does."""
    options = {"guard_filter_fn": skip_torch_compile_dict}
    set_torch_compile_wrapper(model := model.clone(), backend, options, fullgraph=True, keys=BLOCKS)
    return model


def run(model):
    return sample(model, steps=1, side=10)


def assert_near(result, expected):
    """A compiler fuses kernels, and so rounds less."""
    assert (result - expected).norm() <= (0.02 if DEVICE.type == "cuda" else 0) * expected.norm()


@pytest.mark.parametrize("kind", ["stock", "gguf in 8 bits"])
def test_a_class_of_blocks_compiles_once_whatever_the_budget_and_the_lora(models, backend, kind, monkeypatch):
    monkeypatch.setenv("SPILLWAY_8_BIT_PRODUCT", "int8")  # fp8 leaves such small layers alone.
    if kind == "stock":
        plain = with_budget(stock := with_attention(load_stock(models.flux())))
        compiled = with_budget(by_block(stock, backend))
    else:
        plain = with_budget(load_ours(flux_gguf(models, "Q4_K")), compute="8-bit")
        compiled = by_block(plain := with_attention(plain), backend)
    assert_near(result := run(compiled), run(plain))
    assert torch.equal(run(at_residency(compiled, 0)), result)
    assert report(compiled).streamed_bytes_per_step > 0
    for strength in (0.5, 1.0):
        patched, expected = (run(with_lora(each, models.lora(), strength)) for each in (compiled, plain))
        assert_near(patched, expected)
    assert len(backend.graphs) == 2


def test_comfyuis_node_compiles_the_whole_model_with_an_attention_override(models, backend):
    plain = at_residency(load_ours(models.flux()), 0.5)
    untouched, plain = sample(plain, steps=1), with_attention(plain, 0.5)
    result = sample(TorchCompileModel.execute(plain, backend)[0], steps=1)
    assert_near(result, sample(plain, steps=1))
    assert not torch.equal(result, untouched)
    assert sum(".layer." in str(node.target) for each in backend.graphs for node in each.graph.nodes) > 30


def test_a_block_that_is_compiled_by_an_object_patch_keeps_its_lora(models, backend):
    plain = with_attention(with_lora(load_ours(models.flux()), models.lora()))
    (compiled := plain.clone()).add_object_patch(
        BLOCKS[2], torch.compile(plain.get_model_object(BLOCKS[2]), backend=backend)
    )
    assert_near(sample(compiled, steps=1), sample(plain, steps=1))
    assert backend.graphs


@pytest.mark.parametrize("compiled_first", [False, True])
def test_a_vae_that_is_compiled_in_place(models, backend, compiled_first):
    vae, latent = load_stock_vae(models.vae), torch.linspace(-1, 1, 16 * 6).view(1, 16, 2, 3)
    with torch.inference_mode():
        expected, module = vae.decode(latent), vae.first_stage_model
        if not compiled_first:
            with_budget(vae).decode(latent)
        module.decoder.mid.block_1 = torch.compile(module.decoder.mid.block_1, backend=backend, fullgraph=True)
        assert_near(result := with_budget(vae).decode(latent), expected)
        assert torch.equal(at_residency(with_budget(vae), 0).decode(latent), result)
    assert len(backend.graphs) == 1
