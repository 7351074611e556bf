"""A picture-to-picture workflow on a small Flux, for batches."""

import functools
import os
import shutil
import threading
import time

import numpy as np
import PIL.Image
from comfy_support import DEVICE
from gguf_support import flux_gguf

from testbed.batches import Bench, manifest, printed
from testbed.jobs import node

FLAGS = os.environ.get("SPILLWAY_TEST_FLAGS", "").split()
# Without the flag, each of a batch's processes imports torch in another one, to look for a GPU.
ON_THIS_DEVICE = [*FLAGS, *(["--cpu"] if DEVICE.type == "cpu" else [])]
MODEL, VAE = "for-batches.gguf", "for-batches.safetensors"  # The server is shared with tests that bring their own.
PICTURES = ("weir.png", "堰 2.png")
SAMPLING = {"steps": 2, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 0.8}
WORKFLOW = {
    "1": node("SpillwayLoadWithOffload", model_name=MODEL, weights="as stored"),
    "2": node("VAELoader", vae_name=VAE),
    "3": node("LoadImage", image=PICTURES[0]),
    "4": node("VAEEncode", pixels=["3", 0], vae=["2", 0]),
    "5": node("RandomConditioning", model=["1", 0], seed=0, tokens=8),
    "6": node(
        "KSampler", model=["1", 0], positive=["5", 0], negative=["5", 0], latent_image=["4", 0], seed=0, **SAMPLING
    ),
    "7": node("VAEDecode", samples=["6", 0], vae=["2", 0]),
    "8": node("Probe", images=["7", 0], note="", seconds=0.0, model=["1", 0], vae=["2", 0]),
    "9": node("SaveImage", images=["8", 0], filename_prefix="dam"),
}
SEEDS = range(1, 9)
COLUMNS = "6.seed,3.image,8.note\n"


def seeded_rows(notes={}):  # noqa: B006
    return COLUMNS + "".join(f"{seed},{PICTURES[seed % 2]},{notes.get(seed, '')}\n" for seed in SEEDS)


def stock(base, models):
    for path, folder, name in ((flux_gguf(models, "Q8_0"), "diffusion_models", MODEL), (models.vae, "vae", VAE)):
        (base / "models" / folder).mkdir(parents=True, exist_ok=True)
        if not (base / "models" / folder / name).exists():
            shutil.copy(path, base / "models" / folder / name)
    for seed, name in enumerate(PICTURES):
        pixels = np.random.default_rng(seed).integers(256, size=(32, 32, 3), dtype=np.uint8)
        PIL.Image.fromarray(pixels).save(base / "input" / name)


class Batches(Bench):
    def __init__(self, base, models):
        super().__init__(base)
        stock(base, models)

    def begin(self, rows, out, *options, workflow=WORKFLOW, piped=False, flags=ON_THIS_DEVICE, **settings):
        self.forget_sightings()
        path = out.with_suffix(".csv")
        if piped:
            os.mkfifo(path)
            threading.Thread(target=path.write_bytes, args=[rows.encode()], daemon=True).start()
        else:
            path.write_bytes(rows.encode())
        return self.start(workflow, path, out, *options, flags=flags, **settings)

    def run(self, rows, out, *options, status=0, **settings):
        finish(self.begin(rows, out, *options, **settings), out, status)

    def wait_for_note(self, note, process, out):
        while not (seen := [each for each in self.sightings() if each["note"] == note]):
            assert process.poll() is None, printed(out)[-3000:]
            time.sleep(0.05)
        return seen[0]

    @functools.cached_property
    def in_process(self):
        """The folder of a run with nothing wrong, which the tests only read. Its VAE is taken by the switch."""
        self.run(seeded_rows(), self.base / "reference", flags=FLAGS, environment={"SPILLWAY_ALL_MODELS": "1"})
        self.vaes_of_reference = {each["vae"] for each in self.sightings()}
        return self.base / "reference"


def finish(process, out, status=0):
    try:
        assert process.wait(400) == status, printed(out)[-3000:]
    finally:
        process.kill()


def pixels_by_seed(out):
    done = (entry for entry in manifest(out) if entry["files"])
    return {int(entry["values"]["6.seed"]): pixels_of(out / entry["files"][0]) for entry in done}


def pixels_of(path):
    with PIL.Image.open(path) as picture:
        return picture.tobytes()
