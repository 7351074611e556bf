"""The same random things are done to a plain module and to an offloaded one, which must never differ."""

import contextlib
import copy
import io
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
from core_support import CancelledError, cancelling_at, size_of
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from ram_support import stack_on_file

from spillway.offload_core import BudgetTooSmallError, offload

DEPTH = 3
LAYERS = st.builds("blocks.{}.{}".format, st.integers(0, DEPTH - 1), st.sampled_from(["up", "down", "mix"]))
PARAMETERS = st.builds("{}.{}".format, LAYERS, st.sampled_from(["weight", "bias"]))
MODES = st.sampled_from([torch.no_grad, torch.inference_mode, torch.enable_grad])
FACTORS = st.sampled_from([0.5, -1.0, 1.0, 0.0])
VIEWS = {
    "whole": lambda tensor: tensor,
    "data": lambda tensor: tensor.data,
    "rows": lambda tensor: tensor[3:40],
    "every other": lambda tensor: tensor.t()[::2],
    "flat": lambda tensor: tensor.detach().view(-1)[5:77],
    "chunk": lambda tensor: tensor.chunk(4)[2],
}


class BothModules(RuleBasedStateMachine):
    def __init__(self, device):
        super().__init__()
        self.device, self.cleanup = device, contextlib.ExitStack()
        self.path = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))) / "file"
        self.helper = self.cleanup.enter_context(ThreadPoolExecutor(1))
        self.hooks, self.put_aside, self.handle = [], [], None

    @initialize(weights=st.sampled_from(["as stored", "as stored", "lossless"]))
    def start(self, weights):
        self.ours, self.plain, self.x = stack_on_file(self.path, self.device, depth=DEPTH)
        self.file, self.weights = self.path.read_bytes(), weights
        self.handle = offload(self.ours, self.device, vram=size_of(self.plain) * 9 // 10, weights=weights)

    def teardown(self):
        with self.cleanup:
            if self.handle is not None:
                self.call(torch.no_grad, on_helper=False)
                self.handle.release()
                self.assert_state(self.ours.state_dict())
                assert self.path.read_bytes() == self.file

    def both(self, action, when="now"):
        """Do it to each module: now, on another thread, or in the middle of a call, which must then be equal too."""
        results = []
        for module in (self.ours, self.plain):

            def act(*_, module=module):
                if "thread" in when:
                    self.helper.submit(action, module).result(timeout=60)
                else:
                    action(module)

            if "step" in when:
                with module.blocks[1].register_forward_pre_hook(act), torch.no_grad():
                    results.append(module(self.x))
            else:
                act()
        assert not results or torch.equal(*results)

    def assert_state(self, state):
        expected = self.plain.state_dict()
        assert [key for key in expected if not torch.equal(state[key].cpu(), expected[key].cpu())] == []

    WHEN = st.sampled_from(["now", "now", "on a thread", "in a step", "on a thread in a step"])

    @rule(mode=MODES, on_helper=st.booleans())
    def call(self, mode, on_helper):
        run = mode()(lambda: torch.equal(self.ours(self.x), self.plain(self.x)))
        assert self.helper.submit(run).result(timeout=60) if on_helper else run()
        assert self.handle.report().pinned_bytes == 0

    @rule(index=st.integers(0, DEPTH - 1), mode=MODES)
    def call_a_block(self, index, mode):
        with mode():
            assert torch.equal(self.ours.blocks[index](self.x), self.plain.blocks[index](self.x))

    @rule()
    def call_from_two_threads(self):
        other, expected = self.helper.submit(self.ours, self.x), self.plain(self.x)
        assert torch.equal(self.ours(self.x), expected)
        assert torch.equal(other.result(timeout=60), expected)

    @rule()
    def take_a_gradient(self):
        x = self.x.clone().requires_grad_()
        assert torch.equal(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (self.ours, self.plain)))

    @rule(name=PARAMETERS, view=st.sampled_from(sorted(VIEWS)), when=WHEN)
    def read(self, name, view, when):
        seen = []
        self.both(lambda module: seen.append(VIEWS[view](module.get_parameter(name)) * 1), when)
        assert torch.equal(*seen)

    @rule(name=PARAMETERS, view=st.sampled_from(sorted(VIEWS)), factor=FACTORS, mode=MODES, when=WHEN)
    def write(self, name, view, factor, mode, when):
        self.both(mode()(lambda module: VIEWS[view](module.get_parameter(name)).mul_(factor)), when)

    @rule(name=PARAMETERS, factor=FACTORS, when=WHEN)
    def assign_data(self, name, factor, when):
        def assign(module):
            parameter = module.get_parameter(name)
            self.put_aside.append((parameter, parameter.data))
            parameter.data = parameter.data * factor

        self.both(assign, when)

    @precondition(lambda self: self.put_aside)
    @rule()
    def put_data_back(self):
        for _ in range(2):
            parameter, parameter.data = self.put_aside.pop()

    @rule(name=PARAMETERS, factor=FACTORS, when=WHEN)
    def replace_a_parameter(self, name, factor, when):
        layer, _, key = name.rpartition(".")
        values = self.plain.get_parameter(name) * factor
        self.both(lambda m: setattr(m.get_submodule(layer), key, torch.nn.Parameter(values.clone(), False)), when)

    @rule(first=st.integers(0, DEPTH - 1), second=st.integers(0, DEPTH - 1), whole_layer=st.booleans())
    def swap(self, first, second, whole_layer):
        def swap(module):
            one, other = module.blocks[first], module.blocks[second]
            if whole_layer:
                one.mix, other.mix = other.mix, one.mix
            else:
                one.up.weight, other.up.weight = other.up.weight, one.up.weight

        self.both(swap)

    @rule(factor=FACTORS, assign=st.booleans())
    def load_state(self, factor, assign):
        state = {key: value * factor for key, value in self.plain.state_dict().items() if "up" in key}
        self.both(lambda module: module.load_state_dict(copy.deepcopy(state), strict=False, assign=assign))

    @rule(name=LAYERS)
    def hook(self, name):
        def halve(layer, _, output):
            return output * 0.5 + layer.weight[0, 0]

        self.both(lambda module: self.hooks.append(module.get_submodule(name).register_forward_hook(halve)))

    @precondition(lambda self: self.hooks)
    @rule()
    def unhook(self):
        self.hooks.pop().remove()
        self.hooks.pop().remove()

    @rule(name=LAYERS, wraps=st.booleans())
    def patch_a_forward(self, name, wraps):
        def patch(module):
            layer = module.get_submodule(name)
            inner = layer.forward if wraps else lambda x: torch.nn.functional.linear(x, layer.weight, layer.bias)
            layer.forward = lambda x: -inner(x)

        self.both(patch)

    @rule(way=st.sampled_from(["deepcopy", "safetensors", "torch"]))
    def copy_or_save(self, way):
        if way == "deepcopy":
            self.assert_state(copy.deepcopy(self.ours).state_dict())
        elif way == "safetensors":
            self.assert_state(safetensors.torch.load(safetensors.torch.save(self.ours.state_dict())))
        else:
            torch.save(self.ours.state_dict(), file := io.BytesIO())
            self.assert_state(torch.load(io.BytesIO(file.getvalue())))

    @rule(vram=st.sampled_from([0.1, 0.4, 0.7, 2]), ram=st.sampled_from([0.2, 4]))
    def rebudget(self, vram, ram):
        with contextlib.suppress(BudgetTooSmallError):
            self.handle.rebudget(vram=int(vram * size_of(self.plain)), ram=int(ram * size_of(self.plain)))

    @rule(memory=st.sampled_from(["free_vram", "free_ram"]))
    def free(self, memory):
        getattr(self.handle, memory)()

    @rule(after=st.integers(0, 3))
    def cancel(self, after):
        with pytest.raises(CancelledError), self.handle.run(cancelling_at(after)):
            for _ in range(after + 1):
                self.ours(self.x)

    @rule()
    def release_and_offload_again(self):
        self.handle.release()
        self.put_aside.clear()  # They are the first handle's.
        self.handle = offload(self.ours, self.device, weights=self.weights)


def test_an_offloaded_module_is_the_same_module(device):
    run_state_machine_as_test(
        lambda: BothModules(device),
        settings=settings(max_examples=20, stateful_step_count=25),
    )
