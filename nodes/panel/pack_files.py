"""Serves the panel's scripts, the help pages and the examples where ComfyUI tells the page that they are.

Those addresses have the name of the pack's folder. ComfyUI's own routes answer 404 if it has a space or an accent.
"""

import functools
from collections.abc import Mapping
from pathlib import Path

from aiohttp import web

PACK = Path(__file__).parents[2]
_FOLDERS = {"extensions": "web", "workflow_templates": "example_workflows"}


def serve_pack_files(routes: web.RouteTableDef) -> None:
    own_name = "".join(f"\\U{ord(letter):08x}" for letter in PACK.name)  # As a pattern that no letter can break.
    for address, name in _FOLDERS.items():
        folder = PACK / name
        files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*.*")}
        routes.get(f"/{address}/{{pack:{own_name}}}/{{file:.+}}")(functools.partial(_answer, files))


async def _answer(files: Mapping[str, Path], request: web.Request) -> web.FileResponse:
    if (path := files.get(request.match_info["file"])) is None:
        raise web.HTTPNotFound
    return web.FileResponse(path)
