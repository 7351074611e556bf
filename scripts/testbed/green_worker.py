"""Installed as a node pack by `green_pack`: moves ComfyUI's worker thread to the stand-in, ahead of its first job."""

import logging
from pathlib import Path
from typing import Any

import execution

from .green_context import described, enter_stand_in

NODE_CLASS_MAPPINGS: dict[str, type] = {}
_execute = execution.PromptExecutor.execute


def _execute_first_job(*args: Any, **kwargs: Any) -> Any:
    execution.PromptExecutor.execute = _execute
    try:
        Path(__file__).with_name("proof").write_text(described(enter_stand_in()), encoding="utf-8")
    except Exception:  # Raising would end the worker, and leave the benchmark waiting for its job.
        logging.exception("The stand-in is not in force.")
    return _execute(*args, **kwargs)


# ComfyUI has no hook that runs on its worker before the first node.
execution.PromptExecutor.execute = _execute_first_job
