"""The HTTP routes. All that the panel calls are POST, and none takes a path."""

import asyncio
import functools
from typing import Any, TypeVar

from aiohttp import web
from server import PromptServer

from ...offload_core.facade import CacheBusyError, cache_listing
from ..comfyui.running.model import offloaded_models
from ..comfyui.running.runs import after_each_run
from ..comfyui.settings import Memory
from .feed import Feed
from .outcomes import send_outcome
from .snapshot import snapshot, status_of

Value = TypeVar("Value")


async def status(request: web.Request) -> web.Response:
    return web.json_response({"models": [status_of(each, each.handle.report()) for each in offloaded_models()]})


async def watch(feed: Feed, request: web.Request) -> web.Response:
    client_id, watching = await _field(request, "client_id", str), await _field(request, "watching", bool)
    feed.watch(client_id, watching)
    return web.json_response(snapshot() if watching else {})


async def free(request: web.Request) -> web.Response:
    model_id, name = await _field(request, "id", int), await _field(request, "memory", str)
    memory = {each.value: each for each in Memory}.get(name)
    if memory is None:
        raise web.HTTPBadRequest(text="memory must be vram or ram.")
    model = next((each for each in offloaded_models() if each.id == model_id), None)
    if model is None:
        raise web.HTTPNotFound(text="That model is no longer loaded.")
    model.asked_to_free.add(memory)
    if not model.is_running:
        await asyncio.to_thread(model.free_as_asked)  # It waits for the device.
    return web.json_response(snapshot())


async def list_cache(request: web.Request) -> web.Response:
    return web.json_response({"files": [entry._asdict() for entry in await asyncio.to_thread(cache_listing.entries)]})


async def clear_cache(request: web.Request) -> web.Response:
    try:
        await asyncio.to_thread(cache_listing.clear)
    except CacheBusyError as error:
        raise web.HTTPConflict(text=str(error)) from None
    except OSError as error:
        raise web.HTTPInternalServerError(text=f"The cache could not be cleared: {error.strerror}.") from None
    return await list_cache(request)


async def _field(request: web.Request, name: str, kind: type[Value]) -> Value:
    try:
        value: Any = (await request.json())[name]
    except (ValueError, KeyError, TypeError):
        value = None
    if type(value) is not kind:
        raise web.HTTPBadRequest(text=f"The body must be a JSON object whose {name} is of type {kind.__name__}.")
    return value


def add_routes() -> None:
    # A program that embeds ComfyUI may load the nodes with no server.
    server = getattr(PromptServer, "instance", None)
    if server is not None:
        server.routes.get("/spillway/status")(status)
        server.routes.post("/spillway/watch")(functools.partial(watch, Feed(server)))
        server.routes.post("/spillway/free")(free)
        server.routes.post("/spillway/cache/list")(list_cache)
        server.routes.post("/spillway/cache/clear")(clear_cache)
        after_each_run.append(functools.partial(send_outcome, server))
