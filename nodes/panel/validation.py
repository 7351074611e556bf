"""Leaves one error for one mistake. ComfyUI repeats a node's own refusal for every input that its check reads."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from ..comfyui.running.graph import is_ours

_OWN_CHECK = "custom_validation_failed"


@web.middleware
async def one_error_for_a_mistake(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    response = await handler(request)
    is_queueing = request.method == "POST" and request.path in ("/prompt", "/api/prompt")
    body = response.body if is_queueing and isinstance(response, web.Response) else None
    if isinstance(response, web.Response) and isinstance(body, bytes) and _OWN_CHECK.encode() in body:
        answer, prompt = json.loads(body), (await request.json())["prompt"]
        refused = {key: node for key, node in answer["node_errors"].items() if is_ours(node) and key in prompt}
        for key, node in refused.items():
            node["errors"] = _without_repeats(node["errors"], prompt[key]["inputs"])
        if refused:
            response.text = json.dumps(answer)
    return response


def _without_repeats(errors: list[dict[str, Any]], inputs: dict[str, Any]) -> list[dict[str, Any]]:
    """Our checks begin their message with the input's name, or with its value."""

    def is_named(error: dict[str, Any]) -> bool:
        name = error["extra_info"]["input_name"]
        value = inputs.get(name)
        return bool(error["details"].removeprefix(f"{name} - ").startswith((f"{name}: ", f"{value!r} ", f"{value} ")))

    repeats = [error for error in errors if error["type"] == _OWN_CHECK]
    named = [*filter(is_named, repeats)] or repeats
    return [error for error in errors if error in named or error not in repeats]
