"""Has a router ask the fork server at $FORK_SERVER for its shards, and a shard for its loader.

Each process that is forked is noted in the folder $FORKED, as a file named `<shard or loader>-<pid>`.
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

MAX_NUMBER_BYTES = 32


class ForkedProcess:
    """As much of `subprocess.Popen` as a shard uses. The process's input is a pipe, which this one keeps open."""

    def __init__(self, command, *, stdin, stdout=1, stderr=2, env=os.environ):
        assert stdin == subprocess.PIPE
        self.returncode = None
        read_end, self._stdin = os.pipe()
        request = {"command": command, "environment": dict(env), "folder": str(Path.cwd())}
        self._connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._connection.connect(os.environ["FORK_SERVER"])
        socket.send_fds(self._connection, [json.dumps(request).encode()], [read_end, stdout, stderr])
        os.close(read_end)
        self.pid = int(self._connection.recv(MAX_NUMBER_BYTES))
        *_, role, _launch = command
        Path(os.environ["FORKED"], f"{role}-{self.pid}").touch()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()

    def kill(self):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def wait(self):
        if self.returncode is None:
            self.returncode = int(self._connection.recv(MAX_NUMBER_BYTES))
            self._connection.close()
            os.close(self._stdin)
        return self.returncode


class AsyncForkedProcess(ForkedProcess):
    """As much of asyncio's `Process` as a router uses."""

    async def wait(self):
        loop = asyncio.get_running_loop()
        ended = asyncio.Event()
        descriptor = self._connection.fileno()
        loop.add_reader(descriptor, ended.set)
        try:
            await ended.wait()
        finally:
            loop.remove_reader(descriptor)
        return super().wait()


def fork_shards():
    execute = asyncio.create_subprocess_exec

    async def fork_or_execute(*command, **options):
        if "lorafleet_shard" not in command:
            return await execute(*command, **options)
        assert options.pop("start_new_session")  # as every forked process does
        return AsyncForkedProcess(command, **options)

    asyncio.create_subprocess_exec = fork_or_execute


def fork_loaders():
    from lorafleet_shard.loader import client

    client.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": ForkedProcess})
