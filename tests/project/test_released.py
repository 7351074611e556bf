"""Files that 0.1.0 stored still serve. Its code, at commit 1aaaad1, wrote the samples: never make them anew."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from batch_support import pixels_of

from spillway.offload_core import MarlinLinear, offload
from testbed.batches import manifest, printed

SAMPLES = Path(__file__).parent / "released"


def test_a_batch_resumes_from_manifest_1(batches, tmp_path):
    out = shutil.copytree(SAMPLES / "batch" / "out", tmp_path / "out")
    before, pictures = manifest(out), {path: path.stat().st_mtime_ns for path in out.glob("*.png")}
    assert [(entry["version"], len(entry["files"])) for entry in before] == [(1, 1), (1, 1), (1, 1), (1, 0)]
    rows = (SAMPLES / "batch" / "rows.csv").read_text("utf-8").replace("raise", "mended")
    batches.run(rows, out, workflow=json.loads((SAMPLES / "batch" / "workflow.json").read_bytes()))
    assert [each["note"] for each in batches.sightings()] == ["mended"]
    assert "1 done, 3 done before, 0 failed" in printed(out)
    assert {path: path.stat().st_mtime_ns for path in pictures} == pictures
    *kept, added = manifest(out)
    assert kept == before
    assert pixels_of(out / added["files"][0]) == bytes([0, 0, 7]) * 64


def test_marlin_state_dict_1_gives_the_same_bits():
    layers = torch.nn.ModuleDict(
        {
            "int4": MarlinLinear(160, 24),
            "int8": MarlinLinear(160, 24, bias=False, bits=8, group_size=None, dtype=torch.bfloat16),
            "ordered": MarlinLinear(160, 24, group_size=32),
        }
    )
    stored = safetensors.torch.load_file(SAMPLES / "marlin_linears.safetensors")
    layers.load_state_dict(stored)
    # Each row of the identity reads one column of weights, so no CPU's order of summing shows.
    results = {name: layer(torch.eye(160, dtype=layer.weight.dtype)) for name, layer in layers.items()}
    expected = safetensors.torch.load_file(SAMPLES / "marlin_outputs.safetensors")
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    torch.testing.assert_close(dict(layers.state_dict()), stored, rtol=0, atol=0)


@pytest.mark.parametrize("weights", ["int4", "lossless"])
def test_cache_file_1_is_rebuilt_and_deleted(tmp_path, monkeypatch, weights):
    def result(cache):
        monkeypatch.setenv("SPILLWAY_CACHE_DIR", str(cache))
        model = torch.nn.Sequential(torch.nn.Linear(8, 128), torch.nn.Linear(128, 256), torch.nn.Linear(256, 8))
        model.load_state_dict(safetensors.torch.load_file(SAMPLES / "cache" / "model.safetensors"), assign=True)
        with offload(model, "cpu", weights=weights), torch.no_grad():
            return model(torch.eye(8).bfloat16())

    def files(cache):
        return sorted(path.name.partition("-")[2] for path in cache.glob("weights/*-v*"))

    cache = shutil.copytree(SAMPLES / "cache" / weights, tmp_path / "old")
    assert files(cache) == ["v1.checked", "v1.label", "v1.safetensors"]
    rebuilt, then = result(cache), safetensors.torch.load_file(SAMPLES / "cache" / "outputs.safetensors")[weights]
    assert files(cache) == ["v2.label", "v2.safetensors"]
    assert torch.equal(rebuilt, result(tmp_path / "empty"))
    assert (rebuilt - then).norm() < 0.01 * then.norm()  # CPUs sum bf16 in different orders.
