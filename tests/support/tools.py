"""Outside programs, for tests that are marked slow. `.ci/run` installs them, and lets no such test be skipped."""

import os
import shutil
import subprocess

import pytest

from tests.support.server import ROOT


def tool(name):
    """The program's path. Without the program, the test is skipped, or fails if REQUIRE_TOOLS is set."""
    path = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], str(ROOT / ".tools/bin")]))
    if not path:
        reason = f"{name} is not installed; see .ci/run"
        if os.environ.get("REQUIRE_TOOLS"):
            pytest.fail(reason)
        pytest.skip(reason)
    return path


def run(name, *arguments, fails=False, **options):
    """Runs the program, and returns what it printed. With `fails` it must fail, and its stderr is returned too."""
    done = subprocess.run([tool(name), *map(str, arguments)], capture_output=True, text=True, check=False, **options)
    assert bool(done.returncode) == fails, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stderr + done.stdout if fails else done.stdout
