"""A shard's client for its machine's loader process. The first shard there starts it, and restarts it if it dies."""

import contextlib
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_fixed

from lorafleet_proto import CHANNEL_OPTIONS, shard_pb2_grpc
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.errors import AdapterError

RESTART_DELAY = 0.2  # seconds
START_SECONDS = 600  # after this long, a loader that has never answered is taken to hang
RESTORE_SECONDS = 50  # for packing an adapter again; less than the router waits for a load
REPORT_SECONDS = 1  # the loader's deadline comes this much before the router's, so that the router hears the cause


def _loader_died(error: BaseException) -> bool:
    return isinstance(error, grpc.RpcError) and error.code() == grpc.StatusCode.UNAVAILABLE


class LoaderClient:
    """Passes the router's calls about adapters on to the loader, and kills a loader that hangs."""

    def __init__(self, launch: pb.Launch) -> None:
        loader_launch = pb.Launch()
        loader_launch.CopyFrom(launch)
        loader_launch.address = f"unix:{launch.sockets}/loader"
        command = [sys.executable, "-P", "-m", "lorafleet_shard", "loader", MessageToJson(loader_launch, indent=None)]
        self._stub = shard_pb2_grpc.ShardStub(grpc.insecure_channel(loader_launch.address, CHANNEL_OPTIONS))
        self._process: subprocess.Popen[bytes] | None = None
        self._has_answered: subprocess.Popen[bytes] | None = None  # the latest loader known to have finished starting
        self._started_at = time.monotonic()  # of the latest loader
        if launch.shard == launch.neighbours[0]:
            # Linux ties a child's life to the thread that started it, so one lasting thread starts them all.
            threading.Thread(target=self._keep_running, args=(command,), name="loader-parent", daemon=True).start()

    def restore(self, load: pb.Load) -> None:
        """Has the loader pack an adapter again whose packed file is gone, as after a restart with an empty disk."""
        request = pb.PrepareRequest(name=load.name, digest=load.digest, max_pages=len(load.pages), restore=True)
        try:
            digest = self._stub.PrepareAdapter(request, timeout=RESTORE_SECONDS, wait_for_ready=True).digest
        except grpc.RpcError as error:
            raise AdapterError(f"its packed file is gone, and packing it again failed: {error.details()}") from None
        if digest != load.digest:
            raise AdapterError("its packed file is gone, and its source has another version by now")

    def prepare(self, request: pb.PrepareRequest, context: grpc.ServicerContext) -> Any:
        return self._forward(self._stub.PrepareAdapter, request, context)

    def ping(self, request: pb.PingRequest, context: grpc.ServicerContext) -> Any:
        return self._forward(self._stub.PingLoader, request, context)

    def release(self, request: pb.ReleaseRequest, context: grpc.ServicerContext) -> Any:
        return self._forward(self._stub.ReleaseAdapter, request, context)

    def list_adapters(self, request: pb.ListRequest, context: grpc.ServicerContext) -> Any:
        return self._forward(self._stub.ListAdapters, request, context)

    def _forward(self, method: Callable[..., Any], request: Message, context: grpc.ServicerContext) -> Any:
        """Returns the loader's reply, or ends the router's call with the loader's error."""
        # A missed deadline counts only against a loader that was ready for the whole call. Otherwise, on a busy machine
        # or with a source that hangs, the calls that wait for each new loader would kill it before it served anyone.
        process = self._process
        was_ready = process is self._has_answered or time.monotonic() - self._started_at > START_SECONDS
        try:
            reply = self._call(method, request, context)
            self._has_answered = process  # the router's pings see to it that this soon happens
            return reply
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED and process and was_ready:
                process.kill()  # the only way to take back a thread that hangs in a read
            if _loader_died(error):
                context.abort(grpc.StatusCode.INTERNAL, "the loader process died twice")
            context.set_trailing_metadata(tuple((item.key, item.value) for item in error.trailing_metadata() or ()))
            context.abort(error.code(), error.details() or "")

    # A call during which the loader dies is tried once more, since it may not have been the cause. Without the wait,
    # it could go out on the dead connection again.
    @retry(
        retry=retry_if_exception(_loader_died), stop=stop_after_attempt(2), wait=wait_fixed(RESTART_DELAY), reraise=True
    )
    def _call(self, method: Callable[..., Any], request: Message, context: grpc.ServicerContext) -> Any:
        return method(request, timeout=context.time_remaining() - REPORT_SECONDS, wait_for_ready=True)

    def _keep_running(self, command: list[str]) -> None:
        """Starts a new loader whenever the last one ends, for as long as this process lives."""
        while True:
            self._started_at = time.monotonic()
            with contextlib.suppress(OSError), subprocess.Popen(command, stdin=subprocess.PIPE) as self._process:
                self._process.wait()
            time.sleep(RESTART_DELAY)
