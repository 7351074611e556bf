"""Runs in a process of its own: any checkout of Spillway, through released names alone."""

import asyncio
import dataclasses
import os
import time
from pathlib import Path
from typing import Any

import folder_paths
import torch
from cases import Case, Result
from steps import leave_the_card, on_card, timed

import spillway


def fill_cache(case: Case, folder: Path, cache: Path) -> None:
    os.environ["SPILLWAY_CACHE_DIR"] = str(cache)
    folder_paths.add_model_folder_path("diffusion_models", str(folder))
    with torch.inference_mode():
        _load(case)
    leave_the_card()


def take_turn(contender: str, case: Case, stand_in: bool) -> list[Result]:
    with torch.inference_mode(), on_card(stand_in) as slowdown:
        model = _load(case)
        results = [timed(model, contender, case, size, time.perf_counter()) for size in case.latents]
    del model
    leave_the_card()
    return [dataclasses.replace(result, stand_in_slowdown=slowdown) for result in results]


def _load(case: Case) -> Any:
    nodes = {node.define_schema().node_id: node for node in asyncio.run(spillway.comfy_entrypoint().get_node_list())}
    return nodes["SpillwayLoadWithOffload"].execute(model_name=f"{case.model}.safetensors", weights=case.weights)[0]
