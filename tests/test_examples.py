"""The manual's commands and snippets, run as they are written but for the ports."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
import yaml

from tests.support.kubernetes import render
from tests.support.models import SMOL, Model
from tests.support.server import ROOT, Server, environment, free_port
from tests.support.tools import tool

BIN = Path(sys.executable).parent


def blocks(page, language):
    found = re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / page).read_text())
    assert found
    return found


def commands(page, program=""):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [line for line in lines if line.startswith(program)]


def shell(line, *folders):
    path = os.pathsep.join(map(str, [BIN, *folders, os.environ["PATH"]]))
    return subprocess.check_output(line, shell=True, cwd=ROOT, env=environment(PATH=path), text=True)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """Starts the README's server, and yields what points an example at it."""
    folder = tmp_path_factory.mktemp("examples")
    model = Model(folder, SMOL, transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32))
    for name in ("acme/support", "pirate"):
        model.add_adapter(name, 1, ["v_proj"], strength=0.05)
    [line] = commands("README.md", "lorafleet ")
    port = free_port()
    env = {"LORAFLEET_PORT": str(port), "LORAFLEET_GRPC_PORT": "0", "LORAFLEET_MEMORY_LIMIT": "1GiB"}
    with Server(None, command=shlex.split(str(BIN / line)), port=port, env=env, cwd=folder) as server:
        yield lambda text: text.replace(":8000", f":{port}").replace(":50051", f":{server.grpc_port}")
        assert "error=" not in server.log


def test_the_readme_has_no_command_that_is_not_run_here():
    assert {line.split()[0] for line in commands("README.md")} == {"make", "pip", "lorafleet", "curl", "helm"}


def test_the_readmes_setup_commands_resolve():
    """Only that, since this is `make test` itself. The demo and a real install have tests of their own."""
    demo, tests = (shell(line.replace("make", "make --dry-run", 1)) for line in commands("README.md", "make"))
    assert ("lorafleet demo" in demo, "pytest" in tests) == (True, True)
    [line] = commands("README.md", "pip")
    assert "Would install lorafleet-" in shell(f"{line} --dry-run --no-index --no-build-isolation")


def test_the_readmes_request_and_status_page_work(local):
    [line] = commands("README.md", "curl")
    answer = json.loads(shell(local(line), Path(tool("curl")).parent))
    assert (answer["model"], bool(answer["choices"][0]["message"]["content"])) == ("acme/support", True)
    [address] = re.findall("<(http:.*?)>", (ROOT / "README.md").read_text())
    assert "Playground" in shell(local(f"curl {address}"))


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/clients.md"])
def test_the_python_snippets_print_an_answer(local, page):
    for snippet in blocks(page, "python"):
        assert shell(f"python -c {shlex.quote(local(snippet))}").strip()


def test_the_grpcurl_example_gets_an_answer(local):
    [line] = commands("docs/clients.md", "grpcurl")
    assert json.loads(shell(local(line), Path(tool("grpcurl")).parent))["choices"]


def test_the_readmes_helm_command_and_the_manuals_values_render():
    [line] = commands("README.md", "helm")
    assert '"REGISTRY/lorafleet:' in shell(line.replace("install", "template"), Path(tool("helm")).parent)
    kinds = [render({"model": "org/model"} | yaml.safe_load(text)) for text in blocks("docs/deployment.md", "yaml")]
    assert {"Deployment", "InferencePool", "LeaderWorkerSet", "ScaledObject"} < set().union(*kinds)
