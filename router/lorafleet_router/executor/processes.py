"""The shard processes of one machine. They start together, and the death of one is the end of all."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

from google.protobuf.json_format import MessageToJson

from lorafleet_proto import shard_pb2 as pb

READ_BYTES = 16384  # of the shards' output, in one iteration of the event loop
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
        """Starts a process for each rank in the launch's `neighbours`, to listen at these addresses.

        Their output is always read, so no write can stall them. Their input closes when this process is gone, which is
        their sign to exit.
        """
        self = cls()
        read_end, write_end = os.pipe()
        _forward_output(read_end, output)
        try:
            for shard, address in zip(launch.neighbours, addresses, strict=True):
                shard_launch = pb.Launch()
                shard_launch.CopyFrom(launch)
                shard_launch.shard = shard
                shard_launch.address = address
                process = await asyncio.create_subprocess_exec(
                    *command,
                    MessageToJson(shard_launch, indent=None),
                    stdin=asyncio.subprocess.PIPE,
                    stdout=write_end,
                    stderr=write_end,
                    env={**os.environ, **(variables or {})},
                    start_new_session=True,  # out of reach of Ctrl-C
                )
                self.pids.append(process.pid)
                self._processes.append(process)
                self._exits.append(asyncio.create_task(self._watch(process, shard_launch)))
        except BaseException:
            await self.stop()
            raise
        finally:
            os.close(write_end)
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


def _forward_output(descriptor: int, output: OutputSink) -> None:
    """Passes on what arrives in the pipe, and closes it when the last process that writes to it is gone."""
    loop = asyncio.get_running_loop()

    def read() -> None:
        if data := os.read(descriptor, READ_BYTES):
            output(data)
        else:
            loop.remove_reader(descriptor)
            os.close(descriptor)

    loop.add_reader(descriptor, read)
