import dataclasses

from aiohttp import web
from server import PromptServer

from .host.model import reports


async def status(request: web.Request) -> web.Response:
    return web.json_response({"models": [dataclasses.asdict(report) for report in reports()]})


def add_routes() -> None:
    # A program that embeds ComfyUI may load the nodes with no server.
    server = getattr(PromptServer, "instance", None)
    if server is not None:
        server.routes.get("/spillway/status")(status)
