"""The shard processes of one machine. They start together, and the death of one is the end of all."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

from google.protobuf.json_format import MessageToJson

from lorafleet_proto import shard_pb2 as pb

OUTPUT_BYTES = 16384
OutputSink = Callable[[bytes], None]  # is given what the processes print


class ShardProcesses:
    """The child processes that run this machine's shards."""

    def __init__(self) -> None:
        self.pids: list[int] = []
        self.death: asyncio.Future[str] = asyncio.Future()  # how the first of them to die ended
        self._processes: list[asyncio.subprocess.Process] = []
        self._exits: list[asyncio.Task[None]] = []

    @classmethod
    async def spawn(
        cls,
        command: Iterable[str],
        launch: pb.Launch,
        addresses: Sequence[str],
        output: OutputSink,
        variables: Mapping[str, str] | None = None,
    ) -> Self:
        """Starts a process for each of the launch's `neighbours`, to listen at these addresses.

        Their output is always read, so no write can stall them. Their input closes when this process is gone, which is
        their sign to exit.
        """
        self = cls()
        read, write = os.pipe()
        _drain(read, output)
        try:
            for shard, address in zip(launch.neighbours, addresses, strict=True):
                own = pb.Launch()
                own.CopyFrom(launch)
                own.shard = shard
                own.address = address
                process = await asyncio.create_subprocess_exec(
                    *command,
                    MessageToJson(own, indent=None),
                    stdin=asyncio.subprocess.PIPE,
                    stdout=write,
                    stderr=write,
                    env={**os.environ, **(variables or {})},
                    start_new_session=True,  # out of reach of Ctrl-C
                )
                self.pids.append(process.pid)
                self._processes.append(process)
                self._exits.append(asyncio.create_task(self._watch(process, own)))
        except BaseException:
            await self.stop()
            raise
        finally:
            os.close(write)
        return self

    async def stop(self) -> None:
        """Kills them, since they hold nothing that is worth saving."""
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        if self._exits:
            await asyncio.wait(self._exits, timeout=30)  # a process stuck in a GPU driver cannot die yet

    async def _watch(self, process: asyncio.subprocess.Process, launch: pb.Launch) -> None:
        status = await process.wait()
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        if not self.death.done():
            self.death.set_result(f"shard {launch.shard} {how}" if launch.shards > 1 else f"it {how}")


def _drain(descriptor: int, output: OutputSink) -> None:
    loop = asyncio.get_running_loop()

    def read() -> None:
        if data := os.read(descriptor, OUTPUT_BYTES):
            output(data)
        else:
            loop.remove_reader(descriptor)
            os.close(descriptor)

    loop.add_reader(descriptor, read)
