"""The demo, the benchmarks and the library's examples run to their end. Their times are not judged here."""

import re
import runpy
import subprocess
import sys

import pytest
import torch
from comfy_support import load_stock, sample

from testbed.paths import CHECKOUT
from testbed.step_cache import with_step_cache


def run(script, *arguments):
    result = subprocess.run([sys.executable, CHECKOUT / script, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.mark.thorough
def test_the_demo_on_a_given_file(models):
    printed = run("scripts/demo.py", "--model", models.flux("int8_tensorwise"), "--pixels", "64")
    assert "int8_tensorwise.safetensors" in printed
    assert "equal to the stock loader's" in printed


@pytest.mark.alone
@pytest.mark.thorough
def test_the_benchmark(tmp_path, monkeypatch):
    monkeypatch.setenv("SPILLWAY_VRAM_LIMIT", "10 MB")  # So that it streams, and has something to predict.
    contenders = ["--contenders", "Spillway", "ComfyUI default"]
    printed = run("benchmarks/sampling.py", "--small", "--folder", tmp_path, "--cases", "bf16", "fits", *contenders)
    steps, forecasts = printed.split("| Forecast from |")
    assert [line.endswith("| yes |") for line in steps.splitlines() if "| small |" in line] == [True, True]
    changes = re.findall(r"(\w+), Spillway \| small \| (.+?) \|.*% \| (?:yes|no) \|", forecasts)
    assert changes == [("bf16", "no change"), ("bf16", "all in VRAM"), ("fits", "no change")]


@pytest.mark.alone
@pytest.mark.thorough
def test_the_benchmark_names_the_error_that_stopped_a_contender(tmp_path, monkeypatch):
    monkeypatch.setenv("SPILLWAY_VRAM_LIMIT", "1 MB")
    arguments = ["--small", "--folder", tmp_path, "--cases", "bf16", "--contenders", "Spillway"]
    with pytest.raises(AssertionError, match="BudgetTooSmallError"):
        run("benchmarks/sampling.py", *arguments)


def test_the_step_cache_skips_the_blocks_on_every_second_step(models):
    stock, calls = load_stock(models.flux()), []
    stock.model.diffusion_model.single_blocks[0].register_forward_hook(lambda *_: calls.append(None))
    plain, cached = sample(stock, steps=3), with_step_cache(stock)
    result = sample(cached, steps=3)
    assert len(calls) == 3 + 2
    assert 0 < (result - plain).norm() < 0.1 * plain.norm()
    assert torch.equal(sample(cached, steps=3), result)


@pytest.mark.thorough
def test_the_ram_benchmark():
    printed = run("benchmarks/ram.py", "--small")
    assert printed.count("| yes |") == 8  # Two spills, two sizes and four stages, each exact.


@pytest.mark.thorough
def test_each_group_of_the_sanitizer_finds_tests_without_comfyui(monkeypatch):
    script = runpy.run_path(str(CHECKOUT / "scripts/sanitize.py"))
    monkeypatch.setenv("PYTEST_ADDOPTS", "--collect-only")
    for group in script["GROUPS"]:
        command = [sys.executable, "-c", f"import sys; sys.modules['comfy'] = None\n{script['TESTS']}", group]
        result = subprocess.run(command, cwd=CHECKOUT / "tests", capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-3000:]


def test_the_examples_of_the_library(capsys, tmp_path):
    page, program = (CHECKOUT / "docs" / "library.md").read_text(encoding="utf-8"), tmp_path / "examples.py"
    program.write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), encoding="utf-8")
    runpy.run_path(str(program))
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("denoiser: ", ": resident", ": streamed", "100%", "released"))
