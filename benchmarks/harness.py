"""What the benchmarks share: a server in a process of its own, and a line for each target."""

import asyncio
import contextlib
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import dataclass

import psutil
import uvloop

from lorafleet.cli.bench.client import Target
from lorafleet.cli.bench.command import measure

SERVE = (sys.executable, "-m", "lorafleet", "serve", "--grpc-port", "0", "--served-model-name", "base")
START_SECONDS = 300


@dataclass
class Running:
    target: Target
    pid: int
    start_seconds: float

    def run(self, workload, models):
        return uvloop.run(self.measure(workload, models))

    def run_together(self, *loads):
        """Each load is a workload and its adapters. Returns the figures of each."""

        async def together():
            return await asyncio.gather(*(self.measure(*load) for load in loads))

        return uvloop.run(together())

    async def measure(self, workload, models):
        """One run over these adapters, or over the base if there are none. No request may fail."""
        figures = await measure(self.target, workload, models or ["base"], len(models))
        if figures.failures or figures.output_tokens != workload.requests * workload.output_tokens:
            raise RuntimeError(f"requests failed or ended early: {figures}")
        return figures

    def metrics(self):
        """Those that have no labels."""
        with urllib.request.urlopen(f"{self.target.url}/metrics", timeout=30) as response:
            samples = [line.split() for line in response.read().decode().splitlines() if line.startswith("lorafleet_")]
        return {sample[0].removeprefix("lorafleet_"): float(sample[1]) for sample in samples if "{" not in sample[0]}

    def processes(self):
        main = psutil.Process(self.pid)
        return [main, *main.children(recursive=True)]

    def resident_bytes(self):
        return sum(process.memory_info().rss for process in self.processes())

    def cpu_seconds(self):
        times = [process.cpu_times() for process in self.processes()]
        return sum(own.user + own.system for own in times)

    def pause(self):
        """Stops its process group. lorafleet's shards are not in it."""
        os.killpg(self.pid, signal.SIGSTOP)

    def resume(self):
        os.killpg(self.pid, signal.SIGCONT)


@contextlib.contextmanager
def serving(*command, env=None):
    """Adds `--port`, and waits for `/health`. The server's log is shown only if something fails."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    began = time.monotonic()
    arguments = [str(part) for part in (*command, "--host", "127.0.0.1", "--port", port)]
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(
            arguments, stdout=log, stderr=log, env=os.environ | (env or {}), start_new_session=True
        )
        try:
            while not _is_healthy(url):
                if server.poll() is not None or time.monotonic() > began + START_SECONDS:
                    raise RuntimeError("the server did not start")
                time.sleep(0.05)
            yield Running(Target(url), server.pid, time.monotonic() - began)
        except BaseException:
            log.seek(0)
            print(log.read()[-8000:].decode(errors="replace"), file=sys.stderr)
            raise
        finally:
            server.terminate()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGCONT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(30)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def show(name, values, least=None, most=None, digits=0):
    """Prints the median of the values, their range and how it stands against its target. Returns the median."""
    median = statistics.median(values)
    spread = f"({min(values):,.{digits}f} to {max(values):,.{digits}f})" if len(values) > 1 else ""
    verdict = ""
    if least or most:
        met = median >= least if least else median <= most
        verdict = f"{'met' if met else 'MISSED'}: at {'least' if least else 'most'} {least or most:,}"
    print(f"{name:<72}{median:>9,.{digits}f}  {spread:<22}{verdict}".rstrip(), flush=True)
    return median


def show_ratio(name, ours, theirs, **target):
    """Round by round, so that a slow minute of the machine falls on both sides."""
    return show(name, [one / other for one, other in zip(ours, theirs, strict=True)], digits=2, **target)


def _is_healthy(url):
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False
