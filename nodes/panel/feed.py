"""Sends snapshots over ComfyUI's websocket, to the pages that have the panel open and to no other client."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from ..comfyui.running.model import watchers

logger = logging.getLogger(__name__)

EVENT = "spillway.snapshot"
# Each takes the GIL from the sampler for a few milliseconds.
SECONDS_BETWEEN_UPDATES = 2.0


class Feed:
    """It runs on the server's loop, and only while a page watches."""

    def __init__(self, server: Any, snapshot: Callable[[], dict[str, Any]]) -> None:
        self.snapshot = snapshot
        self._server = server
        self._task: asyncio.Task[None] | None = None

    def watch(self, client_id: str, watching: bool) -> None:
        if not watching:
            watchers.discard(client_id)
        elif client_id in self._server.sockets:
            watchers.add(client_id)
            if self._task is None or self._task.done():
                self._task = asyncio.create_task(self._send_updates())

    async def _send_updates(self) -> None:
        while True:
            await asyncio.sleep(SECONDS_BETWEEN_UPDATES)
            watchers.intersection_update(self._server.sockets)
            if not watchers:
                return
            try:
                update = self.snapshot()
            except Exception:
                logger.exception("Spillway: the panel stops updating until it is opened again.")
                watchers.clear()
                return
            for client_id in watchers:
                self._server.send_sync(EVENT, update, client_id)
