"""A client of the server's websocket, as the page is."""

import asyncio
import contextlib
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import aiohttp

from .server import Server


class Listener:
    def __init__(self, server: Server) -> None:
        self.client_id = uuid.uuid4().hex
        self.received: dict[str, list[Any]] = defaultdict(list)  # By the message's type.
        self.times: dict[str, list[float]] = defaultdict(list)  # When each of those came.
        self._server = server

    def watch(self, watching: bool = True) -> Any:
        """Open or close the panel. Opening returns its first snapshot."""
        return self._server.request("/spillway/watch", {"client_id": self.client_id, "watching": watching})

    async def listen(self) -> None:
        address = f"{self._server.url}/ws?clientId={self.client_id}"
        async with aiohttp.ClientSession() as session, session.ws_connect(address) as socket:
            async for message in socket:
                if message.type is aiohttp.WSMsgType.TEXT:
                    body = message.json()
                    self.times[body["type"]].append(time.perf_counter())
                    self.received[body["type"]].append(body["data"])


@contextlib.contextmanager
def listening(server: Server) -> Iterator[Listener]:
    listener, loop = Listener(server), asyncio.new_event_loop()
    task = loop.create_task(listener.listen())
    thread = threading.Thread(target=loop.run_until_complete, args=[asyncio.wait([task])])
    thread.start()
    try:
        server.wait_for(lambda: listener.received["status"])
        yield listener
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
        loop.close()
