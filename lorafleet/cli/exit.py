"""How a command ends: its error message, and its exit status."""

import logging
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from lorafleet_router.errors import StartError

INTERRUPTED = 130  # what a shell reports for a program that SIGINT ended


def run_and_exit(work: Callable[[], None]) -> NoReturn:
    """Runs `work`, and ends the process. A `StartError` is printed as one message, with no traceback."""
    status = 0
    try:
        work()
    except StartError as error:
        logging.shutdown()  # writes out the log first, so that the error is the last line
        print(f"Error: {error}", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        status = INTERRUPTED
    logging.shutdown()
    sys.stdout.flush()
    os._exit(status)  # a normal exit would wait for threads, and a download's thread cannot be interrupted
