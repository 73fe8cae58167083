"""Reads the examples out of the manual's pages, and runs them as a reader would."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.server import ROOT, Server, environment, free_port

BIN = Path(sys.executable).parent


def blocks(page, language):
    found = re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / page).read_text())
    assert found
    return found


def commands(page, program=""):
    """The page's shell commands that start with `program`. An indented line continues the command above it."""
    script = "".join(blocks(page, "sh")).replace("\\\n", " ")
    return [command for command in re.split(r"\n(?! )", script) if command.strip() and command.startswith(program)]


def shell(command, *folders, cwd=ROOT):
    """What the command prints. `folders` are searched for programs, after the tests' own environment."""
    path = os.pathsep.join(map(str, [BIN, *folders, os.environ["PATH"]]))
    return subprocess.check_output(command, shell=True, cwd=cwd, env=environment(PATH=path), text=True)


@contextmanager
def serving(command, folder):
    """Runs a page's `lorafleet serve` in `folder`, on free ports. Yields a function that points an example at them."""
    port = free_port()
    env = {"LORAFLEET_PORT": str(port), "LORAFLEET_GRPC_PORT": "0", "LORAFLEET_MEMORY_LIMIT": "1GiB"}
    with Server(None, command=shlex.split(str(BIN / command)), port=port, env=env, cwd=folder) as server:
        yield lambda text: text.replace(":8000", f":{port}").replace(":50051", f":{server.grpc_port}")
        assert "error=" not in server.log
