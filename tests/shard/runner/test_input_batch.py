"""Every index in a step's message is checked before a kernel can use it."""

import numpy as np
import pytest

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.runner.input_batch import InputBatch
from tests.support.models import VOCAB, prompt
from tests.support.stack import BACKENDS, CAPACITY, Stack


def step_with(slot=0, index=0, block=2, position=0, token=5, top_logprobs=0, row=1, count=2):
    """A sound sequence 10 after a sequence 11 with the given values."""
    step = pb.StepRequest(rows=[row, 0], positions=[position, 0], counts=[count, 3], samples=[True, True])
    step.starts.add(row=0, sequence=10, sampling=pb.Sampling(logprobs=True))
    step.starts.add(row=row, sequence=11, slot=slot, sampling=pb.Sampling(top_logprobs=top_logprobs))
    step.new_blocks.extend([0, 0, 1, row, index, block])
    step.tokens.extend([7, token, *prompt(3)])
    return step


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_index_out_of_range_fails_its_own_sequence_before_any_kernel_sees_it(tiny, backend):
    runner = Stack(tiny, backend).runner
    assert sorted(runner.launch(step_with())().sequences) == [10, 11]
    for fault, reason in [
        ({"position": 15}, "position"),
        ({"position": -1}, "position"),
        ({"position": 2**31 - 1}, "position"),
        ({"token": VOCAB}, "token id"),
        ({"token": -2}, "token id"),
        ({"block": CAPACITY["blocks"] + 1}, "block"),
        ({"block": 0}, "block"),
        ({"index": 9999}, "block"),
        ({"slot": CAPACITY["slots"] + 1}, "slot"),
        ({"top_logprobs": 21}, "sampling"),
    ]:
        result = runner.launch(step_with(**fault))()
        assert list(result.sequences) == [10]
        assert list(result.failures) == [11]
        assert reason in result.failures[11]
        tiny.assert_matches(None, prompt(3), list(result.tokens), list(result.logprobs))


@pytest.mark.parametrize("fault", [{"row": CAPACITY["rows"]}, {"row": -1}, {"row": 0}, {"count": 3}])
def test_a_step_that_makes_no_sense_is_refused(tiny, fault):
    with pytest.raises(ValueError, match="a step"):
        Stack(tiny, "cpu").runner.launch(step_with(**fault))


def test_a_row_keeps_each_sampling_option_under_its_name_until_another_sequence_takes_it():
    options = {
        "temperature": 0.5,
        "top_k": 7,
        "top_p": 0.75,
        "min_p": 0.125,
        "typical_p": 0.25,
        "seed": 2**64 - 1,
        "logprobs": True,
        "top_logprobs": 3,
    }
    batch = InputBatch(pb.Capacity(rows=2), max_blocks_per_row=1, vocab_sizes=np.array([VOCAB]))
    batch.update(pb.StepRequest(starts=[pb.Start(row=1, sampling=pb.Sampling(**options))]))
    assert {name: batch.state[name][1].item() for name in options} == options
    assert not any(batch.state[name][0] for name in options)

    batch.update(pb.StepRequest(starts=[pb.Start(row=1)]))
    assert not any(batch.state[name][1] for name in options)
