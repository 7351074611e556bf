"""The package as pip installs it, outside the checkout and with no ComfyUI."""

import os
import shutil
import subprocess
import sys

import pytest
from core_support import needs_nvrtc

from testbed.paths import CHECKOUT

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
PRELUDE = """
import copy, importlib.util, pathlib, torch, spillway
from spillway.offload_core import *

assert pathlib.Path(spillway.__file__).is_relative_to(pathlib.Path.cwd().parent)
assert importlib.util.find_spec("comfy") is None
device = "cuda" if torch.cuda.is_available() else "cpu"

def size_of(model):
    return sum(each.nbytes for each in model.parameters())

def require_plain(model):
    assert all(type(each) is torch.nn.Parameter and each.is_cpu for each in model.parameters())
    assert not any("forward" in vars(each) for each in model.modules())
"""
# The copies are for alignment: as loaded, weights lie unaligned in the file's map, which changes the last bits.
DDPM = """
import diffusers

def picture():
    return pipeline(generator=torch.Generator().manual_seed(0), num_inference_steps=4, output_type="np").images

pipeline = diffusers.DDPMPipeline.from_pretrained("google/ddpm-cifar10-32")
pipeline.unet = copy.deepcopy(pipeline.unet).to(device)
expected, third = picture(), size_of(pipeline.unet) // 3
assert expected.std() > 0.05
with offload(pipeline.components, device, vram=third) as parts:
    assert (picture() == expected).all()
    assert third / 2 < parts.report()["unet"].peak_vram_bytes <= third
require_plain(pipeline.unet)
pipeline.to(device)
assert (picture() == expected).all()
"""
FLAN_T5 = """
import transformers

def generate():
    made = model.generate(**prompt, max_new_tokens=12, output_logits=True, return_dict_in_generate=True)
    return tokenizer.decode(made.sequences[0], skip_special_tokens=True), torch.stack(made.logits)

tokenizer = transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")
model = copy.deepcopy(transformers.AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")).to(device)
prompt = tokenizer("translate English to German: The water is cold.", return_tensors="pt").to(device)
(text, logits), budget = generate(), size_of(model) // 3
assert "Wasser" in text, text
for mark in (lambda table: table, look_up_on_cpu, read_in_place):
    mark(model.get_input_embeddings())
    with offload(model, device, vram=budget) as handle:
        again = generate()
        assert again[0] == text and torch.equal(again[1], logits)
        assert handle.report().streamed_bytes_per_step > 0
        assert budget / 2 < handle.report().peak_vram_bytes <= budget
    require_plain(model)
model.to(device)
assert torch.equal(generate()[1], logits)
"""
KERNELS = """
from spillway.kernels.marlin import launcher, packing
from spillway.kernels.runtime import nvrtc

constants = launcher.decode_constants(packing.Format(4, 64), torch.bfloat16)
assert nvrtc.cubin_for("decode.cu", constants, 86, pathlib.Path.cwd()).startswith(b"\\x7fELF")
linear = torch.nn.Linear(256, 256, device=device, dtype=torch.bfloat16)
x = torch.randn(4, 256, device=device, dtype=torch.bfloat16)
assert (MarlinLinear.from_linear(linear, bits=8)(x) - linear(x)).abs().max() < 0.05
"""


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The folders that pip has filled, by where the package came from."""
    base = tmp_path_factory.mktemp("installed")
    source = base / "any name"
    shutil.copytree(CHECKOUT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info"))
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "All"]):
        call("git", *author, *arguments, cwd=source)
    call(*PIP, "wheel", *OFFLINE, "--wheel-dir", base, source)
    (wheel,) = base.glob("spillway-*-py3-none-any.whl")
    for name, requirement in {"wheel": wheel, "git": f"git+{source.as_uri()}"}.items():
        call(*PIP, "install", *OFFLINE, "--no-compile", "--target", base / name, requirement)
    (base / "elsewhere").mkdir()
    return {name: base / name for name in ("wheel", "git")}


def run_python(folder, *arguments):
    search = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return call(sys.executable, *arguments, cwd=folder.parent / "elsewhere", env={**os.environ, "PYTHONPATH": search})


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_has_every_source_and_nothing_else(installed, origin):
    def sources(folder, pattern):
        found = (path for path in folder.glob(pattern) if path.is_file() and "__pycache__" not in path.parts)
        return {path.relative_to(folder): path.read_bytes() for path in found}

    patterns = ("*.py", "batch/**/*", "kernels/**/*", "nodes/**/*", "offload_core/**/*", "system/**/*")
    expected = {path: content for pattern in patterns for path, content in sources(CHECKOUT, pattern).items()}
    assert sources(installed[origin] / "spillway", "**/*") == expected
    assert "--comfyui PATH" in run_python(installed[origin], "-m", "spillway", "batch", "--help")


@pytest.mark.parametrize(
    ("origin", "program"),
    [
        pytest.param("wheel", DDPM, id="ddpm"),
        pytest.param("git", FLAN_T5, id="flan-t5", marks=pytest.mark.thorough),
        pytest.param("wheel", KERNELS, id="kernels", marks=needs_nvrtc),
    ],
)
def test_it_runs(installed, origin, program):
    assert run_python(installed[origin], "-c", f"{PRELUDE}{program}print('to the end')").endswith("to the end\n")
