"""The shard's end of its loader process: starts it, passes calls on, and replaces it when it dies or hangs."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message

from lorafleet_proto import CHANNEL_OPTIONS, shard_pb2_grpc
from lorafleet_proto import shard_pb2 as pb


class LoaderLink:
    def __init__(self, launch: pb.Launch) -> None:
        own = pb.Launch()
        own.CopyFrom(launch)
        own.address += "-loader"
        self._command = [sys.executable, "-P", "-m", "lorafleet_shard", "loader", MessageToJson(own, indent=None)]
        self._stub = shard_pb2_grpc.ShardStub(grpc.insecure_channel(own.address, CHANNEL_OPTIONS))
        self._lock = threading.Lock()
        # Linux ties a child's life to the thread that started it, so one lasting thread starts them all.
        self._parent = ThreadPoolExecutor(1, "loader-parent")
        self._process = self._start()

    def forward(self, method: str, request: Message, context: grpc.ServicerContext) -> Any:
        """A call that finds the loader dead is tried once more: it may not have been the cause."""
        for last_try in (False, True):
            process = self._process
            if process.poll() is not None:
                process = self._replace(process)
            try:
                return getattr(self._stub, method)(request, timeout=context.time_remaining(), wait_for_ready=True)
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.UNAVAILABLE:
                    self._replace(process)
                    if last_try:
                        context.abort(grpc.StatusCode.INTERNAL, "the loader process died twice")
                    continue
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    self._replace(process)  # the only way to take back a thread that hangs in a read
                context.abort(error.code(), error.details() or "")
        raise AssertionError("unreachable")

    def _start(self) -> "subprocess.Popen[bytes]":
        return self._parent.submit(lambda: subprocess.Popen(self._command, stdin=subprocess.PIPE)).result()

    def _replace(self, process: "subprocess.Popen[bytes]") -> "subprocess.Popen[bytes]":
        with self._lock:
            if self._process is process:
                process.kill()
                self._process = self._start()
            return self._process
