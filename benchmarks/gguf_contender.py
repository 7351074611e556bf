"""Runs in a process of its own: writes the GGUF benchmark's files, and runs one contender on one of them."""

import dataclasses
import hashlib
import itertools
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import comfy.sd
import comfy.utils
import folder_paths
import model_files
import torch
from cases import ALL_IN_VRAM, GGUF_ENCODER, SPILLWAY, Case, Result
from steps import compiled_by_block, leave_the_card, on_card, timed

from spillway.nodes.comfyui.loading.loaders import load_clip_with_offload, load_with_offload
from spillway.nodes.comfyui.settings import Compute
from testbed import checkpoints, companions, gguf_files
from testbed.gguf_pack import imported_pack
from testbed.process_ram import private_ram

_ENCODER_TYPE = "mochi"  # It takes T5-XXL alone, and pads a prompt to 256 tokens as Flux does.


def prepare(folder: Path, names: Collection[str], small: bool) -> None:
    flux = checkpoints.flux_shapes(hidden=256, double=1, single=2) if small else checkpoints.flux_shapes()
    t5 = companions.t5_shapes()
    renamed = {name: t5[key] for key, name in gguf_files.llama_cpp_names(t5, "t5encoder").items()}
    contents = {
        "flux-Q4_K.gguf": (gguf_files.random_stored(flux, gguf_files.as_published("Q4_K")), "flux"),
        "flux-Q8_0.gguf": (gguf_files.random_stored(flux, gguf_files.as_published("Q8_0")), "flux"),
        "t5-Q5_K.gguf": (gguf_files.random_stored(renamed, _as_t5_is_published), "t5encoder"),
    }

    def provide(name: str) -> None:
        if not (folder / name).exists():
            gguf_files.write(folder / name, *contents[name])
        model_files.read_into_page_cache(folder / name)

    with ThreadPoolExecutor() as writers:
        written = writers.map(provide, contents.keys() & names)
        model_files.prepare(folder, {*names} - contents.keys(), small)
        list(written)


def _as_t5_is_published(name: str, shape: torch.Size) -> str:
    return "Q5_K" if len(shape) == 2 and "rel_b" not in name else "F32"


def run_case(contender: str, case: Case, folder: Path, stand_in: bool, peer: Path | None) -> Result:
    run = _encode if case.name == GGUF_ENCODER else _sample
    for kind in ("diffusion_models", "text_encoders"):
        folder_paths.add_model_folder_path(kind, str(folder))
    nodes = None if contender in (SPILLWAY, ALL_IN_VRAM) else imported_pack(peer).NODE_CLASS_MAPPINGS
    with torch.inference_mode(), on_card(stand_in) as slowdown:
        result = run(contender, case, folder, nodes)
    leave_the_card()
    return dataclasses.replace(result, stand_in_slowdown=slowdown)


def _sample(contender: str, case: Case, folder: Path, peers_nodes: Any) -> Result:
    started = time.perf_counter()
    if peers_nodes:
        (model,) = peers_nodes["UnetLoaderGGUF"]().load_unet(case.model)
    elif contender == SPILLWAY:
        model = load_with_offload(str(folder / case.model), compute=Compute(case.compute))
    else:
        model = comfy.sd.load_diffusion_model(str(folder / f"{case.model}.safetensors"))
    if case.lora:
        lora = comfy.utils.load_torch_file(str(folder / "lora.safetensors"))
        model = comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0.0)[0]
    result = timed(
        compiled_by_block(model) if case.compiled else model, contender, case, next(iter(case.latents)), started
    )
    if contender == SPILLWAY:
        result.report = dataclasses.asdict(model.offloaded.handle.report())
    return result


def _encode(contender: str, case: Case, folder: Path, peers_nodes: Any) -> Result:
    started, ends, digest = time.perf_counter(), [], hashlib.sha256()
    if peers_nodes:
        (clip,) = peers_nodes["CLIPLoaderGGUF"]().load_clip(case.model, _ENCODER_TYPE)
    else:
        clip = load_clip_with_offload([str(folder / case.model)], clip_type=comfy.sd.CLIPType[_ENCODER_TYPE.upper()])
    results = []
    for index in range(case.steps):
        results.append(clip.encode_from_tokens(clip.tokenize(f"a quiet weir at dusk, with {index} herons")).cpu())
        ends.append(time.perf_counter())
    for result in results:
        if not (result.isfinite().all() and result.std() > 0):
            raise ArithmeticError(f"{contender} gave a result that would compare equal to any other.")
        digest.update(result.numpy().tobytes())
    seconds = [end - start for start, end in itertools.pairwise(ends)]
    return Result(case.name, "256 tokens", contender, ends[0] - started, seconds, digest.hexdigest(), private_ram())
