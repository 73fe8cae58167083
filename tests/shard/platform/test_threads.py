"""The threads of a shard on a CPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import prompt
from tests.support.server import Server, assert_matches_peft, environment

TWO_THREADS_ON_ONE_CORE = """
import os, torch
from lorafleet_shard.platform import threads as tuning

def step_until(threads):
    while torch.get_num_threads() != threads:
        x.sin_()
        tuner.adjust()
    print(threads)

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
torch.set_num_threads(2)
x = torch.ones(1 << 22)
tuner = tuning.ThreadTuner()
step_until(1)
tuning.RETRY_SECONDS = 0
step_until(2)
"""


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the kernel does not count waits")
def test_a_thread_that_finds_no_core_is_given_up_and_tried_again_later():
    command = [sys.executable, "-c", TWO_THREADS_ON_ONE_CORE]
    assert subprocess.check_output(command, env=environment(), text=True, timeout=120).split() == ["1", "2"]


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_loading_warm_up_and_steps_share_one_openmp_team(tiny):
    env = {"OMP_NUM_THREADS": "2", "OMP_DISPLAY_AFFINITY": "true", "OMP_AFFINITY_FORMAT": "member %n is %i"}
    with Server(tiny, env=env) as server:
        assert_matches_peft(tiny, "a", prompt(100), server.complete("a", prompt(100), 4))
        assert len(set(re.findall(r"member 0 is (\w+)", server.log))) == 1
