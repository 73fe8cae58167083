"""The accept loop. uvloop's own drops connections at the open-file limit; this one leaves them in the backlog."""

import asyncio
import contextlib
import json
import resource
import socket
import ssl
import time
from collections import OrderedDict
from collections.abc import Callable
from http import HTTPStatus
from typing import cast

from lorafleet_router.errors import RequestError, StartError

BACKLOG = 8192
WANTED_FILES = 1 << 20
OWN_FILES = 96  # kept for the router itself: shard pipes and sockets, gRPC, imports
SPARE_CONNECTIONS = 64  # never taken by generation, so that probes and refusals get through
CROWDED_IDLE_SECONDS = 8
ACCEPTS_AT_ONCE = 32


def raise_file_limit() -> int:
    """Raises the soft limit on open files as far as the system allows, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, WANTED_FILES), 10240):
        if wanted > soft:
            with contextlib.suppress(OSError, ValueError):  # macOS reports no hard limit, but has one
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return wanted
    return soft


def tls_context(cert: str | None, key: str | None) -> ssl.SSLContext | None:
    if not cert:
        if key:
            raise StartError("--tls-key needs --tls-cert")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert, key, password="")  # or OpenSSL would ask at the terminal
    except OSError as error:
        raise StartError(f"--tls-cert and --tls-key must be a matching pair of PEM files: {error}") from None
    return context


class Listener:
    """The HTTP port. It accepts as many connections as the open-file limit allows, and closes those that idle."""

    def __init__(
        self, *, host: str, port: int, file_limit: int, client_timeout: float, tls: ssl.SSLContext | None
    ) -> None:
        try:
            addresses = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
            family, *_, address = min(addresses)  # IPv4, if the name has both kinds
            both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
            self._socket = socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=both)
        except (OSError, UnicodeError) as error:
            raise StartError(f"cannot listen on {host}:{port} ({error}); change --host or --port") from None
        self._socket.setblocking(False)
        self.host, self.port = self._socket.getsockname()[:2]
        self.client_timeout = client_timeout
        self._tls = tls
        self._max_connections = max(2, file_limit - OWN_FILES)
        self.max_requests = max(self._max_connections // 2, self._max_connections - SPARE_CONNECTIONS)
        self._open: set[Connection] = set()
        self._idle: OrderedDict[Connection, float] = OrderedDict()  # with no request in hand, longest first
        self._room = asyncio.Event()

    @property
    def crowded(self) -> bool:
        """Connections should then close after their answer, to let others in."""
        return len(self._open) > self._max_connections // 2

    @property
    def has_unsent(self) -> bool:
        return any(connection.unsent for connection in self._open)

    async def run(self, protocol: Callable[[], asyncio.Protocol]) -> None:
        with self._socket:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._close_idle())
                while True:
                    for client in await self._accept():
                        connection = Connection(self, protocol())
                        self._open.add(connection)
                        tasks.create_task(self._connect(client, connection))

    def set_idle(self, connection: "Connection", idle: bool) -> None:
        self._idle.pop(connection, None)
        if idle and connection in self._open:
            self._idle[connection] = time.monotonic()

    def closed(self, connection: "Connection") -> None:
        self.set_idle(connection, False)
        self._open.discard(connection)
        self._room.set()

    async def _accept(self) -> list[socket.socket]:
        while len(self._open) >= self._max_connections:
            self._room.clear()
            await self._room.wait()
        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        loop.add_reader(self._socket, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self._socket)
        clients = []
        try:
            for _ in range(min(ACCEPTS_AT_ONCE, self._max_connections - len(self._open))):
                clients.append(self._socket.accept()[0])
        except (BlockingIOError, ConnectionError):
            pass
        except OSError:  # out of descriptors or buffers after all; the clients wait in the backlog
            await asyncio.sleep(0.1)
        return clients

    async def _connect(self, client: socket.socket, connection: "Connection") -> None:
        try:
            seconds = min(self.client_timeout, CROWDED_IDLE_SECONDS) if self._tls else None
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection, client, ssl=self._tls, ssl_handshake_timeout=seconds
            )
        except OSError:
            client.close()
            self.closed(connection)

    async def _close_idle(self) -> None:
        while True:
            await asyncio.sleep(min(1, self.client_timeout / 4))
            full = len(self._open) >= self._max_connections
            patience = min(self.client_timeout, CROWDED_IDLE_SECONDS) if full else self.client_timeout
            while self._idle and time.monotonic() - next(iter(self._idle.values())) > patience:
                self._idle.popitem(last=False)[0].time_out(patience, full)


class Connection(asyncio.Protocol):
    """Stands before the HTTP protocol to count connections, and to time those that have no request in hand."""

    def __init__(self, listener: Listener, http: asyncio.Protocol) -> None:
        self.listener = listener
        self._http = http
        self._transport: asyncio.Transport | None = None
        self._busy = False  # a handler is working on its request
        self._begun = False  # part of a request has arrived, and no handler has it yet
        self._answered = False  # it has had a request before
        self.writable = asyncio.Event()
        self.writable.set()

    @property
    def unsent(self) -> int:
        return self._transport.get_write_buffer_size() if self._transport else 0

    def set_busy(self, busy: bool) -> None:
        self._busy = busy
        self._begun = False
        if busy:
            self._answered = True
        self.listener.set_idle(self, not busy)

    def time_out(self, seconds: float, crowded: bool) -> None:
        """A client between requests expects a close and reconnects; one that has had no answer yet is told why."""
        if crowded and (self._begun or not self._answered):
            self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, "the server is at its open-file limit, and cannot wait longer")
        elif self._begun:
            self._refuse(
                HTTPStatus.REQUEST_TIMEOUT, f"no whole request arrived within {seconds:g} s (--client-timeout)"
            )
        self.abort()

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        body = json.dumps(RequestError(status.value, message).body())
        head = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: application/json\r\nRetry-After: 1\r\n"
        if self._transport:
            self._transport.write(f"{head}Connection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

    def abort(self) -> None:
        if self._transport:
            self._transport.abort()  # close() would wait for ever on a client that does not read

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.set_busy(False)
        self._http.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self.listener.closed(self)
        self._http.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not (self._busy or self._begun):  # a new request gets the whole time for its headers
            self._begun = True
            self.listener.set_idle(self, True)
        self._http.data_received(data)

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self.writable.clear()
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self.writable.set()
        self._http.resume_writing()
