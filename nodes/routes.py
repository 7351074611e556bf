import dataclasses

from aiohttp import web
from server import PromptServer

from .host.model import offloaded_models


async def status(request: web.Request) -> web.Response:
    models = [{**dataclasses.asdict(each.handle.report()), "kind": each.kind.value} for each in offloaded_models()]
    return web.json_response({"models": models})


def add_routes() -> None:
    # A program that embeds ComfyUI may load the nodes with no server.
    server = getattr(PromptServer, "instance", None)
    if server is not None:
        server.routes.get("/spillway/status")(status)
