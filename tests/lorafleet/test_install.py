"""lorafleet works when it is installed outside the checkout.

Its dependencies come from the test's own environment, to save their download.
"""

import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support.models import prompt
from tests.support.server import ROOT, Server, assert_matches_peft


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_lorafleet_answers_with_an_adapter(tiny, tmp_path, source):
    pip = [sys.executable, "-m", "pip", "-q"]
    options = ["--no-deps", "--no-build-isolation", "--no-index"]
    target = f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", *options, "-w", tmp_path, ROOT], check=True)
        [target] = tmp_path.glob("*.whl")
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    [packages] = home.glob("lib/*/site-packages")
    # A plain path is not searched for further .pth files, so the editable checkout stays out of sight.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run([home / "bin/python", *pip[1:], "install", *options, "--ignore-installed", target], check=True)

    outside = {"cwd": tmp_path, "env": {"PYTHONPATH": ""}}
    found = subprocess.check_output(
        [home / "bin/python", "-c", "import lorafleet_shard as s; print(s.__file__)"], **outside
    )
    assert found.decode().startswith(str(packages))
    with Server(tiny, command=(home / "bin/lorafleet", "serve"), **outside) as server:
        assert_matches_peft(tiny, "a", prompt(5), server.complete("a", prompt(5)))
