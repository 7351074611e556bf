"""The HTTP routes. All that the panel calls are POST."""

import asyncio
import functools
import ipaddress
from typing import Any, TypeVar

from aiohttp import web

from ...offload_core.facade import CACHE_VARIABLE, CacheBusyError, cache_listing
from ..comfyui.job_queue import has_jobs
from ..comfyui.running.model import offloaded_models
from ..comfyui.running.runs import after_each_run
from ..comfyui.settings import Memory
from ..preferences import Preferences
from .feed import Feed
from .outcomes import send_outcome
from .snapshot import left_to_comfyui, snapshot, status_of

Value = TypeVar("Value")


async def status(request: web.Request) -> web.Response:
    models = [status_of(each, each.handle.report()) for each in offloaded_models()]
    return web.json_response({"models": models, "left_to_comfyui": left_to_comfyui()})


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


async def list_settings(preferences: Preferences, request: web.Request) -> web.Response:
    return web.json_response(preferences.shown())


async def change_setting(server: Any, preferences: Preferences, request: web.Request) -> web.Response:
    name = await _field(request, "name", str)
    value = await _field(request, "value", bool if name == "all_models" else str)
    if name == "cache_folder" and not _is_from_this_computer(request):
        raise web.HTTPForbidden(text=f"Choose the folder on the computer that runs ComfyUI, or set {CACHE_VARIABLE}.")
    if name == "cache_folder" and has_jobs(server):
        raise web.HTTPConflict(text="A job may be writing to the cache. Change its folder once the queue is empty.")
    try:
        await asyncio.to_thread(preferences.change, name, value)
    except ValueError as error:
        raise web.HTTPBadRequest(text=str(error)) from None
    except OSError as error:
        raise web.HTTPInternalServerError(text=f"The setting could not be saved: {error.strerror}.") from None
    return await list_settings(preferences, request)


async def _field(request: web.Request, name: str, kind: type[Value]) -> Value:
    try:
        value: Any = (await request.json())[name]
    except (ValueError, KeyError, TypeError):
        value = None
    if type(value) is not kind:
        raise web.HTTPBadRequest(text=f"The body must be a JSON object whose {name} is of type {kind.__name__}.")
    return value


def _is_from_this_computer(request: web.Request) -> bool:
    return request.remote is not None and ipaddress.ip_address(request.remote).is_loopback


def add_routes(server: Any, preferences: Preferences) -> None:
    server.routes.get("/spillway/status")(status)
    server.routes.post("/spillway/watch")(functools.partial(watch, Feed(server)))
    server.routes.post("/spillway/free")(free)
    server.routes.post("/spillway/cache/list")(list_cache)
    server.routes.post("/spillway/cache/clear")(clear_cache)
    server.routes.post("/spillway/settings/list")(functools.partial(list_settings, preferences))
    server.routes.post("/spillway/settings/change")(functools.partial(change_setting, server, preferences))
    after_each_run.append(functools.partial(send_outcome, server))
