"""Hook LoRAs, which a conditioning carries, against stock."""

import comfy.hooks
import comfy.sd
import pytest
import torch
from comfy_extras.nodes_hooks import SetClipHooks
from comfy_support import (
    ADAPTERS,
    CLIP_LAYER,
    LAYER,
    load_our_clip,
    load_ours,
    load_stock,
    load_stock_clip,
    report,
    sample,
    tensors,
    with_budget,
    with_lora,
)

from spillway.offload_core import BudgetTooSmallError


def fading(hooks):
    keyframes = comfy.hooks.HookKeyframeGroup()
    for start, strength in ((0.0, 1.0), (0.4, 0.3)):
        keyframes.add(comfy.hooks.HookKeyframe(strength, start, guarantee_steps=0))
    hooks.set_keyframes_on_hooks(keyframes)
    return hooks


def scheduled(models):
    hooks = fading(comfy.hooks.create_hook_lora(models.lora(1), 0.8, 0.0))
    return lambda conditioning: comfy.hooks.set_hooks_for_conditioning(conditioning, hooks)


def masked(models):
    """Each half of the picture has a LoRA of its own, and a third conditioning has none."""
    left = (torch.arange(64) < 32).float().expand(1, 64, 64)
    loras = models.lora(1), tensors(LAYER, ADAPTERS["loha"] | ADAPTERS["diff"])
    halves = [
        (comfy.hooks.create_hook_lora(lora, 0.8, 0.0), mask) for lora, mask in zip(loras, (left, 1 - left), strict=True)
    ]

    def condition(conditioning):
        parts = (comfy.hooks.set_conds_props([conditioning], 1.0, "default", mask, hooks)[0] for hooks, mask in halves)
        return sum(parts, conditioning)

    return condition


def model_as_lora(models):
    target = tensors(LAYER, {"weight": ADAPTERS["diff"]["diff"]}, 0.03)
    hooks = comfy.hooks.create_hook_model_as_lora(target, None, 0.6, 0.0)
    return lambda conditioning: comfy.hooks.set_hooks_for_conditioning(conditioning, hooks)


@pytest.mark.parametrize(("hooked", "stored_as"), [(scheduled, "bf16"), (masked, "bf16"), (model_as_lora, "fp8")])
def test_they_equal_stock_over_an_ordinary_lora_and_leave_nothing_behind(models, hooked, stored_as):
    stock, ours = (with_lora(load(models.flux(stored_as)), models.lora()) for load in (load_stock, load_ours))
    expected, plain = sample(stock, condition=hooked(models)), sample(ours)
    assert not torch.equal(expected, plain)
    with pytest.raises(BudgetTooSmallError) as refusal:
        sample(with_budget(ours, vram="1 MB"), condition=hooked(models))
    ours = with_budget(ours, vram=refusal.value.minimum_bytes)
    assert torch.equal(sample(ours, condition=hooked(models)), expected)
    assert report(ours).peak_vram_bytes <= report(ours).budget_bytes
    assert torch.equal(sample(ours), plain)
    if hooked is scheduled:
        assert torch.equal(sample(with_budget(stock), condition=hooked(models)), expected)
        assert torch.equal(sample(stock, condition=hooked(models)), expected)


@pytest.mark.usefixtures("shared_cache")
def test_on_quantized_weights_one_acts_as_an_ordinary_lora(models):
    ours, lora = load_ours(models.flux(), "int4"), tensors(LAYER, ADAPTERS["lora"])
    hooks = comfy.hooks.create_hook_lora(lora, 0.8, 0.0)
    hooked = sample(ours, steps=1, condition=lambda each: comfy.hooks.set_hooks_for_conditioning(each, hooks))
    assert torch.equal(hooked, sample(with_lora(ours, lora, 0.8), steps=1))
    assert not torch.equal(hooked, sample(ours, steps=1))


@pytest.mark.parametrize("by_schedule", [False, True])
def test_on_a_text_encoder(models, by_schedule):
    lora = tensors(f"text_encoders.clip_l.transformer.{CLIP_LAYER}", {"diff": (1024, 256)})

    def results(clip):
        with torch.inference_mode():
            hooks = fading(comfy.hooks.create_hook_lora(lora, 0.0, 1.0))
            (hooked,) = SetClipHooks().apply_hooks(clip, by_schedule, False, hooks)
            tokens = clip.tokenize("a quiet weir")
            return [result for each in (hooked, clip) for result, _ in each.encode_from_tokens_scheduled(tokens)]

    # With dynamic VRAM, stock puts the hooks on a second copy of the encoder, and runs the first.
    ours, expected = (
        results(load_our_clip(models.clip())),
        results(load_stock_clip(models.clip(), disable_dynamic=True)),
    )
    assert len(ours) == len({each.sum().item() for each in ours}) == 2 + by_schedule
    assert all(map(torch.equal, ours, expected))
