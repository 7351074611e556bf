"""ComfyUI's model compiler is off for the length of our steps, and only then."""

import threading

import pytest
import torch
from comfy.cli_args import args
from comfy_support import DEVICE, LAYER, WIDTH, in_block, load_ours, load_stock, sample

from spillway.nodes.comfyui.running.compiler import without_comfy_compiler


@pytest.fixture(autouse=True)
def compiler_is_on(monkeypatch):
    monkeypatch.setattr(args, "disable_comfy_compiler", False, raising=False)


def test_it_is_off_in_each_attempt_at_a_step_and_on_for_stock(models):
    def runs_out_once():
        seen.append(args.disable_comfy_compiler)
        if len(seen) == 1:
            raise torch.OutOfMemoryError

    seen, ours = [], load_ours(models.flux())
    sample(in_block(ours, runs_out_once), steps=1, side=2)
    sample(in_block(load_stock(models.flux()), runs_out_once), steps=1, side=2)
    assert seen == [True, True, False]


def test_it_is_off_for_a_layer_that_is_called_by_itself(models):
    class Notes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, arguments=(), options=None):
            seen.extend([args.disable_comfy_compiler] * (func is torch.nn.functional.linear))
            return func(*arguments, **(options or {}))

    seen, ours = [], load_ours(models.flux())
    with torch.inference_mode(), Notes():
        ours.model.get_submodule(LAYER)(torch.ones(1, WIDTH, device=DEVICE, dtype=ours.model.get_dtype_inference()))
    assert seen == [True] and not args.disable_comfy_compiler


@pytest.mark.parametrize("users_flag", [False, True])
def test_the_last_of_overlapping_steps_puts_the_users_flag_back(users_flag):
    def other_step():
        with without_comfy_compiler():
            has_begun.set()
            may_end.wait()

    args.disable_comfy_compiler, has_begun, may_end = users_flag, threading.Event(), threading.Event()
    other = threading.Thread(target=other_step, daemon=True)
    with without_comfy_compiler(), without_comfy_compiler():
        other.start()
        has_begun.wait()
    assert args.disable_comfy_compiler
    may_end.set()
    other.join()
    assert args.disable_comfy_compiler is users_flag
