"""The way to the machine's loader process. The first shard there starts it, and replaces it when it dies or hangs."""

import contextlib
import subprocess
import sys
import threading
import time
from typing import Any

import grpc
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message

from lorafleet_proto import CHANNEL_OPTIONS, shard_pb2_grpc
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.errors import AdapterError

RESTART_DELAY = 0.2
RESTORE_SECONDS = 50  # under the router's limit for a load
REPORT_SECONDS = 1  # the loader's deadline comes this much before the router's, so that the router hears the cause


class LoaderClient:
    def __init__(self, launch: pb.Launch) -> None:
        own = pb.Launch()
        own.CopyFrom(launch)
        own.address = f"unix:{launch.sockets}/loader"
        command = [sys.executable, "-P", "-m", "lorafleet_shard", "loader", MessageToJson(own, indent=None)]
        self._stub = shard_pb2_grpc.ShardStub(grpc.insecure_channel(own.address, CHANNEL_OPTIONS))
        self._process: subprocess.Popen[bytes] | None = None
        if launch.shard == launch.neighbours[0]:
            # Linux ties a child's life to the thread that started it, so one lasting thread starts them all.
            threading.Thread(target=self._keep_running, args=(command,), name="loader-parent", daemon=True).start()

    def restore(self, load: pb.Load) -> None:
        """Packs the adapter again, as a machine that came back with an empty disk must."""
        request = pb.PrepareRequest(name=load.name, digest=load.digest, max_pages=len(load.pages), restore=True)
        try:
            digest = self._stub.PrepareAdapter(request, timeout=RESTORE_SECONDS, wait_for_ready=True).digest
        except grpc.RpcError as error:
            raise AdapterError(f"its packed file is gone, and packing it again failed: {error.details()}") from None
        if digest != load.digest:
            raise AdapterError("its packed file is gone, and its source has another version by now")

    def forward(self, method: str, request: Message, context: grpc.ServicerContext, retry: bool = True) -> Any:
        """A call during which the loader dies is tried once more: it may not have been the cause."""
        process = self._process
        seconds = context.time_remaining() - REPORT_SECONDS
        try:
            return getattr(self._stub, method)(request, timeout=seconds, wait_for_ready=True)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                if retry:
                    time.sleep(RESTART_DELAY)  # or the call could go out on the dead connection again
                    return self.forward(method, request, context, retry=False)
                context.abort(grpc.StatusCode.INTERNAL, "the loader process died twice")
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED and process:
                process.kill()  # the only way to take back a thread that hangs in a read
            context.abort(error.code(), error.details() or "")

    def _keep_running(self, command: list[str]) -> None:
        while True:
            with contextlib.suppress(OSError), subprocess.Popen(command, stdin=subprocess.PIPE) as self._process:
                self._process.wait()
            time.sleep(RESTART_DELAY)
