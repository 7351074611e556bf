"""An offloaded module under torch.compile."""

import copy

import pytest
import torch
from core_support import CancelledError, cancelling_at

from spillway.offload_core import offload


class Odd(torch.nn.Module):
    """Layers that are ops, beside all that ends a graph."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(64, 64)
        self.strided = torch.nn.Conv2d(64, 32, (3, 5), stride=(2, 1), padding=(1, 0), dilation=(1, 2))
        self.same = torch.nn.Conv1d(32, 64, 4, padding="same", padding_mode="circular")
        self.linear, self.read = torch.nn.Linear(64, 96), torch.nn.Linear(96, 64)

    def forward(self, tokens):
        x = self.strided(self.table(tokens).movedim(-1, 1)).flatten(2)
        x = self.linear(self.same(x).transpose(1, 2).to(self.linear.weight.dtype)).relu()
        return x @ self.read.weight.t() + self.read(input=x)


def test_it_gives_the_plain_modules_result_at_any_size_and_after_a_cancel(device):
    torch.manual_seed(0)
    model, graphs = Odd().requires_grad_(False), []
    twin = copy.deepcopy(model).to(device)
    with offload(model, device, weights="lossless") as handle, torch.no_grad():
        handle.rebudget(vram=handle.report().minimum_bytes)
        compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
        for height in (5, 8, 11):
            tokens = torch.randint(64, (2, height, 12), device=device)
            assert torch.equal(compiled(tokens), twin(tokens))
        assert handle.report().steps == 3
        for count in range(2, 5):
            with pytest.raises(CancelledError), handle.run(cancelling_at(count)):
                compiled(tokens)
            assert handle.report().pinned_bytes == 0
        assert torch.equal(compiled(tokens), twin(tokens))
    assert any(".layer." in str(node.target) for each in graphs for node in each.graph.nodes)
    with torch.no_grad():
        assert torch.equal(compiled(tokens.cpu()), twin.cpu()(tokens.cpu()))
    torch.compiler.reset()


@pytest.mark.thorough
def test_inductor_knows_that_a_layers_result_is_aligned(device):
    """The graph has only library calls, so that it needs no C++ compiler."""
    from torch._inductor.utils import run_and_get_code

    layer = torch.nn.Sequential(torch.nn.Linear(128, 128)).requires_grad_(False)
    x, twin = torch.randn(8, 8, device=device), copy.deepcopy(layer).to(device)
    widening = torch.randn(8, 128, device=device)
    layer.forward = torch.compile(lambda x: layer[0](x @ widening))
    with offload(layer, device), torch.no_grad(), torch._inductor.config.patch(force_disable_caches=True):
        result, codes = run_and_get_code(layer, x)
    torch.compiler.reset()
    assert torch.equal(result, twin(x @ widening))
    (code,) = (each for each in codes if ".layer." in each)
    assert "assert_alignment" in code
    assert "assumed to be not aligned" not in code
