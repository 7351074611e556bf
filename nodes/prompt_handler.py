"""What Spillway does with each job as it is queued, by the server or by a batch."""

from typing import Any

from .comfyui.all_models.wiring import with_all_models
from .comfyui.job_queue import put_handler_last, replace_outdated_nodes
from .preferences import Preferences


class SpillwayPromptHandler:
    """`comfyui/batch/embedded.py` finds it by this name."""

    def __init__(self, server: Any, preferences: Preferences) -> None:
        self._server = server
        self._preferences = preferences

    def install(self) -> None:
        self._server.add_on_prompt_handler(self)
        self._server.app.on_startup.append(self._go_last)

    async def _go_last(self, _app: object) -> None:
        """A handler after ours that copied the job would keep the diverted links, and lose the nodes they lead to."""
        put_handler_last(self._server, self)

    def __call__(self, request: dict[str, Any]) -> dict[str, Any]:
        """It runs on the server's loop, before ComfyUI has checked the job."""
        if isinstance(prompt := request.get("prompt"), dict) and self._preferences.all_models:
            # ComfyUI does this next, and would copy our links into nodes that are saved.
            replace_outdated_nodes(self._server, prompt)
            request["prompt"] = with_all_models(prompt)
        return request
