"""A program that reads a grammar, and prints what is wrong with it, if anything.

llguidance follows a schema's references by recursion, so a long chain of them kills its process.
This one has a smaller stack than the shard's threads, and limits on its time and memory.
"""

import contextlib
import resource
import sys
import threading

SECONDS = 10
MEMORY_BYTES = 2 << 30
STACK_BYTES = 1 << 20

if __name__ == "__main__":
    from concurrent.futures import ThreadPoolExecutor

    from llguidance import LLMatcher

    for limit, value in (
        (resource.RLIMIT_CPU, SECONDS),
        (resource.RLIMIT_DATA, MEMORY_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        with contextlib.suppress(OSError, ValueError):  # the hard limit is lower already, or the system refuses
            resource.setrlimit(limit, (value, value))
    threading.stack_size(STACK_BYTES)
    trial = ThreadPoolExecutor().submit(LLMatcher.validate_grammar_with_warnings, sys.stdin.buffer.read().decode())
    failed, messages = trial.result()
    sys.stdout.buffer.write(messages[0][:2000].encode() if failed else b"")
