"""The HTTP routes. All that the panel calls are POST."""

import asyncio
import functools
import ipaddress
from typing import Any, TypeVar

from aiohttp import web

from ...offload_core.facade import CACHE_VARIABLE, CacheBusyError, cache_listing
from ..comfyui.job_queue import has_jobs, unfinished_jobs_of
from ..comfyui.running.model import offloaded_models
from ..comfyui.running.runs import after_each_failure, after_each_run
from ..comfyui.settings import Memory
from ..preferences import Preferences
from .doctor import DoctorError, doctors_report
from .feed import Feed
from .pack_files import serve_pack_files
from .recorder import Recorder
from .snapshot import left_to_comfyui, snapshot, status_of
from .validation import one_error_for_a_mistake

Value = TypeVar("Value")

_LONGEST_WORKFLOW_NAME = 1024


async def status(request: web.Request) -> web.Response:
    models = [status_of(each, each.handle.report()) for each in offloaded_models()]
    return web.json_response({"models": models, "left_to_comfyui": left_to_comfyui()})


async def watch(feed: Feed, request: web.Request) -> web.Response:
    client_id, watching = await _field(request, "client_id", str), await _field(request, "watching", bool)
    feed.watch(client_id, watching)
    return web.json_response(feed.snapshot() if watching else {})


async def free(feed: Feed, request: web.Request) -> web.Response:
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
    return web.json_response(feed.snapshot())


async def list_outcomes(recorder: Recorder, request: web.Request) -> web.Response:
    return web.json_response({"lines": recorder.outcomes.shown(await _field(request, "workflow", str))})


async def claim_jobs(server: Any, recorder: Recorder, request: web.Request) -> web.Response:
    client_id, workflow = await _field(request, "client_id", str), await _workflow_name(request, "workflow")
    job_ids = unfinished_jobs_of(server, client_id)
    job_ids += [job.id for job in [*recorder.jobs] if job.client_id == client_id]
    recorder.outcomes.claim(client_id, workflow, job_ids)
    return web.json_response({})


async def copy_outcomes(recorder: Recorder, request: web.Request) -> web.Response:
    workflow, to = await _workflow_name(request, "workflow"), await _workflow_name(request, "to")
    recorder.outcomes.copy(workflow, to, await _field(request, "keep", bool))
    return web.json_response({})


async def run_doctor(server: Any, preferences: Preferences, request: web.Request) -> web.Response:
    folder = preferences.shown()["cache_folder_in_use"]
    try:
        report = await asyncio.to_thread(doctors_report, folder, functools.partial(has_jobs, server))
    except DoctorError as error:
        raise web.HTTPConflict(text=str(error)) from None
    return web.json_response({"report": report})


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


async def _workflow_name(request: web.Request, field: str) -> str:
    name = await _field(request, field, str)
    if len(name) > _LONGEST_WORKFLOW_NAME:
        raise web.HTTPBadRequest(text=f"{field} may have {_LONGEST_WORKFLOW_NAME} characters at most.")
    return name


def _is_from_this_computer(request: web.Request) -> bool:
    return request.remote is not None and ipaddress.ip_address(request.remote).is_loopback


def add_routes(server: Any, preferences: Preferences) -> None:
    recorder = Recorder(server)
    feed = Feed(server, functools.partial(snapshot, server, recorder, preferences))
    server.routes.get("/spillway/status")(status)
    server.routes.post("/spillway/watch")(functools.partial(watch, feed))
    server.routes.post("/spillway/free")(functools.partial(free, feed))
    server.routes.post("/spillway/outcomes/list")(functools.partial(list_outcomes, recorder))
    server.routes.post("/spillway/outcomes/claim")(functools.partial(claim_jobs, server, recorder))
    server.routes.post("/spillway/outcomes/copy")(functools.partial(copy_outcomes, recorder))
    server.routes.post("/spillway/doctor")(functools.partial(run_doctor, server, preferences))
    server.routes.post("/spillway/cache/list")(list_cache)
    server.routes.post("/spillway/cache/clear")(clear_cache)
    server.routes.post("/spillway/settings/list")(functools.partial(list_settings, preferences))
    server.routes.post("/spillway/settings/change")(functools.partial(change_setting, server, preferences))
    serve_pack_files(server.routes)
    server.app.middlewares.append(one_error_for_a_mistake)
    after_each_run.append(recorder.note_run)
    after_each_failure.append(recorder.note_failure)
