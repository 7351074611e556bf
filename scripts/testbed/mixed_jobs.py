"""A random stream of jobs on small models, with every kind of loader and setting, some of them cancelled."""

import random
import time
from collections import Counter
from typing import Any, NamedTuple

import torch

from .jobs import checkpoint_job, with_node_after, with_our_loaders, with_settings
from .server import JobError, Server, Workflow
from .workflows import headless_example, with_stock_loader

_CANCELLED_SHARE = 0.3


class _Task(NamedTuple):
    stock: Workflow
    budgets: list[tuple[list[Any], range]]  # For each model's output, the sizes to try, in KB.
    expected: torch.Tensor


class MixedJobs:
    def __init__(self, server: Server, flux: str, lora: str, checkpoint: str, seed: int = 0) -> None:
        self.outcomes: Counter[str] = Counter()
        self._server, self._chance, self._seconds = server, random.Random(seed), 1.0
        plain = with_stock_loader(headless_example(flux, pixels=64, steps=3))
        styled = with_node_after(plain, ["1", 0], "LoraLoaderModelOnly", lora_name=lora, strength_model=1.0)
        server.run(with_stock_loader(headless_example(flux, pixels=32, steps=1)))  # On Hopper the first run differs.
        parts = {kind: ["checkpoint", index] for index, kind in enumerate(("model", "clip", "vae"))}
        self._tasks = [self._task(each, {"model": ["1", 0]}) for each in (plain, styled)]
        self._tasks.append(self._task(checkpoint_job(checkpoint, "a weir"), parts))

    def run_one(self) -> None:
        chance = self._chance
        task = chance.choice(self._tasks)
        weights = chance.choice([None, "as stored", "as stored", "lossless"])
        workflow = task.stock if weights is None else with_our_loaders(task.stock, weights)
        for output, sizes in task.budgets:
            # A new size each time also keeps ComfyUI from answering out of its cache.
            workflow = with_settings(
                workflow,
                output,
                vram=f"{chance.choice(sizes)} KB",
                ram=chance.choice(["auto", "32 MB"]),
                priority=chance.choice(["low", "normal", "high"]),
                after_use=chance.choice(["keep", "keep", "free vram", "free vram and ram"]),
            )
        started, job = time.perf_counter(), self._server.queue(workflow)
        if cancels := chance.random() < _CANCELLED_SHARE:
            time.sleep(chance.random() * self._seconds)
            self._server.request("/interrupt", {})
        try:
            self.outcomes["right" if torch.equal(self._server.result(job), task.expected) else "wrong"] += 1
            self._seconds = time.perf_counter() - started
        except JobError as error:
            if not (cancels and "interrupted" in str(error)):
                raise
            self.outcomes["cancelled"] += 1

    def _task(self, stock: Workflow, outputs: dict[str, list[Any]]) -> _Task:
        self._server.run(with_our_loaders(stock))
        budgets = []
        for model in self._server.models()[: len(outputs)]:
            least = 2 * model["minimum_bytes"] // 1024  # Packed weights need room to be decoded.
            budgets.append((outputs[model["kind"]], range(least, least + model["weight_bytes"] // 1024)))
        return _Task(stock, budgets, self._server.run(stock))
