"""What lasts as long as the server does: its resources, and its background tasks, which are watched."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class Lifetime(contextlib.AsyncExitStack):
    """An exit stack that also runs background tasks, and reports the first that fails.

    asyncio keeps a task's error to itself until someone awaits the task. A server could therefore lose a part, such as
    its accept loop, and live on without it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()

    def start_task(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Runs the work in the background until the stack closes. If it raises, that is the `failure`."""
        task = asyncio.create_task(work)
        task.add_done_callback(self._task_ended)
        self.callback(task.cancel)
        return task

    def _task_ended(self, task: "asyncio.Task[Any]") -> None:
        if not task.cancelled():
            error = task.exception()
        elif task.cancelling():  # it was told to stop
            error = None
        else:
            error = RuntimeError(f"a task ended because something that it awaited was cancelled: {task.get_coro()}")
        if error and not self.failure.done():
            self.failure.set_result(error)
