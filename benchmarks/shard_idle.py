"""How well the real router feeds a shard: 256 chat streams over 32 adapters, against a fake shard with 8 ms steps."""

import asyncio
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import uvloop

from lorafleet.cli import DEMO_MODEL
from lorafleet.launcher import launch
from lorafleet_router.settings import Settings

STREAMS, TOKENS, ROUNDS, TARGET = 256, 1500, 3, 0.05


async def stream(port, number):
    """A bare client, because it shares the machine's cores with the server. Returns its number of chunks."""
    fields = {"model": f"adapter-{number % 32}", "messages": [{"role": "user", "content": "Hello"}], "stream": True}
    body = json.dumps(fields | {"max_tokens": TOKENS, "stream_options": {"include_usage": True}})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"POST /v1/chat/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    data = await reader.read()
    writer.close()
    assert b'"completion_tokens":%d' % TOKENS in data, data[-500:]
    return data.count(b'"delta"')


async def crowd(port):
    return sum(await asyncio.gather(*(stream(port, number) for number in range(STREAMS))))


async def say_port(url):
    print(url.rpartition(":")[2], flush=True)


def main():
    with subprocess.Popen(
        [sys.executable, __file__, "serve"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as server:
        try:
            port, router = int(server.stdout.readline()), psutil.Process(server.pid)
            for _ in range(ROUNDS):
                began, cpu = time.monotonic(), sum(router.cpu_times()[:2])
                chunks = uvloop.run(crowd(port))
                seconds, cpu = time.monotonic() - began, sum(router.cpu_times()[:2]) - cpu
                shard, tokens = (
                    json.loads(next(line for line in server.stderr if line.startswith(b"{"))),
                    STREAMS * TOKENS,
                )
                print(
                    f"shard idle {shard['idle']:.1%} of {shard['steps']} full steps (target: under {TARGET:.0%}); "
                    f"{tokens / seconds:,.0f} tokens/s, {tokens / cpu:,.0f} per second of router CPU, "
                    f"{tokens / chunks:.2f} per chunk"
                )
        finally:
            server.terminate()


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        settings = Settings(DEMO_MODEL, port=0, grpc_port=0, load_format="dummy")
        launch(settings, say_port, [sys.executable, str(Path(__file__).with_name("fake_shard.py"))])
    else:
        main()
