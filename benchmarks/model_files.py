"""Runs in a process of its own: writes the benchmark's models, and reads them into the page cache."""

import dataclasses
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from cases import CASES, DEFAULT
from contender import run_case

from spillway.offload_core.base.sizes import MIB
from testbed import checkpoints, companions

LORA_RANK = 64
_WAN_BLOCKS, _LTX_BLOCKS = 8, 24


def provide(folder: Path, contents: Mapping[str, checkpoints.Tensors]) -> None:
    with ThreadPoolExecutor() as writers:
        list(writers.map(_provide_one, (folder / f"{name}.safetensors" for name in contents), contents.values()))


def _provide_one(path: Path, tensors: checkpoints.Tensors) -> None:
    if not path.exists():
        checkpoints.write(path, tensors)
    read_into_page_cache(path)


def read_into_page_cache(path: Path) -> None:
    block = bytearray(16 * MIB)
    with path.open("rb", buffering=0) as file:
        while file.readinto(block):
            pass


def prepare(folder: Path, names: Collection[str], small: bool) -> None:
    tiny_flux = checkpoints.flux_shapes(hidden=256, double=1, single=2)
    flux = tiny_flux if small else checkpoints.flux_shapes()
    wan = checkpoints.wan_shapes(256, 512, 2) if small else checkpoints.wan_shapes(blocks=_WAN_BLOCKS)
    unet = companions.small_unet_shapes() if small else companions.sdxl_shapes()
    z_image = checkpoints.z_image_shapes(layers=1) if small else checkpoints.z_image_shapes()
    contents = {
        "flux": checkpoints.random_weights(flux, torch.bfloat16),
        "flux-int8": checkpoints.quantized(checkpoints.random_weights(flux, torch.bfloat16), "int8_tensorwise"),
        "flux-fp8": checkpoints.random_weights(flux, torch.float8_e4m3fn),
        "sdxl": checkpoints.random_weights(unet, torch.float16),
        "z-image": checkpoints.random_weights(z_image, torch.bfloat16),
        "lora": checkpoints.random_lora(flux, LORA_RANK),
        "wan": checkpoints.random_weights(wan, torch.float16),
        "ltx": checkpoints.random_weights(companions.ltx2_shapes(1 if small else _LTX_BLOCKS), torch.bfloat16),
        "warm-up": checkpoints.random_weights(tiny_flux, torch.bfloat16),
    }
    provide(folder, {name: contents[name] for name in (*names, "warm-up")})
    # So that the first contender does not pay for reading CUDA's libraries from disk.
    warm_up = dataclasses.replace(CASES[0], model="warm-up", latents={"": (1, 16, 32, 32)})
    run_case(DEFAULT, warm_up.made_small() if small else warm_up, folder)
