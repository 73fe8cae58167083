"""The probes, over HTTP and as standard gRPC health. They read a flag, and never queue behind requests."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import grpc
from aiohttp import web
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from lorafleet_router.api.http import STATE, json_response
from lorafleet_router.errors import RequestError, StartError
from lorafleet_router.state import State

routes = web.RouteTableDef()


@routes.get("/health")
async def can_generate(http: web.Request) -> web.Response:
    return _verdict(http.app[STATE].unhealthy)


@routes.get("/live")
async def is_alive(http: web.Request) -> web.Response:
    return _verdict(http.app[STATE].dead)


def _verdict(trouble: str | None) -> web.Response:
    if trouble:
        raise RequestError(503, trouble)
    return json_response({"status": "ok"})


@contextlib.asynccontextmanager
async def serve_grpc(state: State, host: str) -> AsyncIterator[int]:
    """Yields the port. `host` is a numeric address, in brackets if IPv6."""
    servicer, statuses = health.aio.HealthServicer(), health_pb2.HealthCheckResponse

    async def mirror() -> None:
        shown = None
        while True:
            if (status := statuses.NOT_SERVING if state.unhealthy else statuses.SERVING) != shown:
                await servicer.set("", shown := status)
            await asyncio.sleep(0.05)

    # With gRPC's default, a second server on the same port would silently take half of the calls.
    server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    address = f"{host}:{state.settings.grpc_port}"
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise StartError(f"cannot listen for gRPC on {address}; change --grpc-port (0 takes a free one)") from None
    task = asyncio.create_task(mirror())
    await server.start()
    try:
        yield port
    finally:
        task.cancel()
        await server.stop(None)
