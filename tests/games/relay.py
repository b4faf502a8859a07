"""A TCP relay on loopback that breaks its connections in the ways that networks do."""

import asyncio
import socket
import struct


def frame(kind, stream=0, payload=b""):
    """An HTTP/2 frame with no flags."""
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, 0, stream) + payload


class Relay:
    """Passes bytes on until `fault` is set. That strikes once, in place of the next answer."""

    def __init__(self, target):
        self._target = target.split(":")
        self._writers, self._tasks = [], []
        self.fault = None
        self.after = lambda: True  # The fault waits until this holds.

    async def start(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    async def stop(self):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        for writer in self._writers:
            writer.transport.abort()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _connect(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection(*self._target)
        self._writers += [to_client, to_server]
        requests = asyncio.create_task(self._pass_requests(from_client, to_server))
        answers = asyncio.create_task(self._pass_answers(from_server, to_client, requests))
        self._tasks += [requests, answers]

    async def _pass_requests(self, reader, writer):
        while piece := await reader.read(65536):
            writer.write(piece)

    async def _pass_answers(self, reader, writer, requests):
        while True:
            header = await reader.readexactly(9)
            payload = await reader.readexactly(int.from_bytes(header[:3]))
            stream = int.from_bytes(header[5:])
            if self.fault and stream and self.after():
                break
            writer.write(header + payload)
        fault, self.fault = self.fault, None
        requests.cancel()
        if fault == "reset":
            linger = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            writer.get_extra_info("socket").setsockopt(*linger)
        if fault == "stream reset":
            writer.write(frame(3, stream, struct.pack(">I", 2)))
        if fault != "silence":
            writer.close()
