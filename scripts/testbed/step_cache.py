"""A step cache for Flux that attaches itself as TeaCache does. Copied into `custom_nodes`, this file is its node."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

_Streams = dict[str, Any]


def with_step_cache(model: Any) -> Any:
    """A clone that runs no block on every second step, and adds what the blocks added on the step before."""
    network = model.get_model_object("diffusion_model")
    kept: dict[object, torch.Tensor] = {}

    def wrapper(apply_model: Callable[..., torch.Tensor], call: dict[str, Any]) -> torch.Tensor:
        sigmas = call["c"]["transformer_options"]["sample_sigmas"]
        step = int((sigmas > call["timestep"][0].item()).sum())
        conds = (*call["cond_or_uncond"], call["input"].shape)
        earlier = kept.pop(conds, None)
        blocks = _Blocks(network, earlier if step % 2 else None)
        with mock.patch.object(network, "forward_orig", functools.partial(blocks.forward, network.forward_orig)):
            result = apply_model(call["input"], call["timestep"], **call["c"])
        if blocks.added is not None and step % 2 == 0 and step + 2 < len(sigmas):
            kept[conds] = blocks.added
        return result

    model = model.clone()
    model.set_model_unet_function_wrapper(wrapper)
    return model


class _Blocks:
    """Flux's blocks for one call. Told what they add, it skips them. Otherwise it runs them and finds that out."""

    def __init__(self, network: Any, added: torch.Tensor | None) -> None:
        self.added = added
        self._names = [("double_block", index) for index in range(len(network.double_blocks))]
        self._names += [("single_block", index) for index in range(len(network.single_blocks))]

    def forward(self, original: Any, *args: Any, transformer_options: dict[str, Any], **kwargs: Any) -> Any:
        first, *_, last = self._names
        replaced: dict[tuple[str, int], Callable[[_Streams, Any], Any]]
        if self.added is None:
            replaced = {first: self._run_first, last: self._run_last}
        else:
            replaced = dict.fromkeys(self._names, lambda streams, _: streams)
            replaced[last] = lambda streams, _: {"img": streams["img"] + self.added}
        options = transformer_options | {"patches_replace": {"dit": replaced}}
        return original(*args, transformer_options=options, **kwargs)

    def _run_first(self, streams: _Streams, block: Any) -> Any:
        self._before = torch.cat((streams["txt"], streams["img"]), 1)
        return block["original_block"](streams)

    def _run_last(self, streams: _Streams, block: Any) -> Any:
        after = block["original_block"](streams)
        self.added = after["img"] - self._before
        return after


class StepCache:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"
    CATEGORY = "testing"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}}

    def patch(self, model: Any) -> tuple[Any]:
        return (with_step_cache(model),)


NODE_CLASS_MAPPINGS = {"StepCache": StepCache}
