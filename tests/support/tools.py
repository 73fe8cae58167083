"""Programs that some tests need. `.ci/run` installs them, and does not let those tests be skipped."""

import os
import shutil
import subprocess

import pytest

from tests.support.server import ROOT


def tool(name):
    path = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], str(ROOT / ".tools/bin")]))
    if not path:
        (pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip)(f"{name} is not installed; see .ci/run")
    return path


def run(name, *arguments, fails=False, **options):
    """What it printed, or with `fails`, its complaint."""
    done = subprocess.run([tool(name), *map(str, arguments)], capture_output=True, text=True, check=False, **options)
    assert bool(done.returncode) == fails, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stderr + done.stdout if fails else done.stdout
