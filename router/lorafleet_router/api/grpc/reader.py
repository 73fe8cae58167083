"""Reads a call's request message within the router's limits, as api/http/bodies.py reads a body.

grpc.aio reads a unary call's message before its handler runs, and so before anyone could refuse it. The methods are
therefore registered as if their requests were streams, which is the same on the wire.
"""

import asyncio
import contextlib
import traceback
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from lorafleet_proto import inference_pb2 as api
from lorafleet_router.engine import SMALL_BODY_BYTES, Engine
from lorafleet_router.errors import RequestError
from lorafleet_router.fair_semaphore import FairSemaphore
from lorafleet_router.request import Tenant
from lorafleet_router.telemetry.report import Report

# gRPC tells a message's size only once it has all of it. So a tenant's messages are read a few at a time.
READS_AT_ONCE = 4
SLOW_READ_SECONDS = 1  # a read that takes longer goes on without its slot, so that it holds up no other
Context = grpc.aio.ServicerContext[Any, Any]
M = TypeVar("M", bound=Message)


def add_to_server(servicer: object, server: grpc.aio.Server) -> None:
    """Registers lorafleet.v1.Inference. Each method is given the call's context, and must read its own message."""
    service = api.DESCRIPTOR.services_by_name["Inference"]
    handlers: dict[str, Any] = {}
    for method in service.methods:
        behavior = _freeing_its_message(getattr(servicer, method.name))
        serialize = getattr(api, method.output_type.name).SerializeToString
        if method.server_streaming:
            handlers[method.name] = grpc.stream_stream_rpc_method_handler(behavior, response_serializer=serialize)
        else:
            handlers[method.name] = grpc.stream_unary_rpc_method_handler(behavior, response_serializer=serialize)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, handlers)])


def _freeing_its_message(method: Callable[[Context], Awaitable[Any]]) -> Callable[[object, Context], Awaitable[Any]]:
    """gRPC keeps a failed call's exception in a reference cycle, and with it the frames that hold the message."""

    async def behavior(_messages: object, context: Context) -> Any:
        try:
            return await method(context)
        except grpc.aio.AbortError as abort:
            traceback.clear_frames(abort.__traceback__)
            raise

    return behavior


class MessageReader:
    """Reads request messages. Until it does, HTTP/2's flow control keeps all but a message's start with its client."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._slots = defaultdict[str, FairSemaphore](lambda: FairSemaphore(READS_AT_ONCE))  # by tenant

    async def read(self, context: Context, kind: type[M], tenant: Tenant, report: Report) -> M:
        seconds = self._engine.settings.client_timeout
        with self._engine.receive(tenant, report) as reservation:
            try:
                async with self._slot(tenant, connection=context.peer()), asyncio.timeout(seconds):
                    data = await context.read()
            except TimeoutError:
                raise RequestError(408, f"the message did not arrive within {seconds:g} s (--client-timeout)") from None
            if not isinstance(data, bytes):
                raise RequestError(400, "the call has no request message")
            if len(data) > SMALL_BODY_BYTES:
                self._engine.body_budget.reserve_now(reservation, len(data))
        try:
            return kind.FromString(data)
        except DecodeError:
            raise RequestError(400, f"the message is not a valid {kind.__name__}") from None

    @contextlib.asynccontextmanager
    async def _slot(self, tenant: Tenant, connection: str) -> AsyncIterator[None]:
        """One of the tenant's slots, at which its connections take turns."""
        slots = self._slots[tenant.name]
        await slots.acquire(connection)
        with contextlib.ExitStack() as held:
            held.callback(slots.release)
            timer = asyncio.get_running_loop().call_later(SLOW_READ_SECONDS, held.close)
            held.callback(timer.cancel)
            yield
