"""The steps that the loop sends, with no shard behind it."""

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.executor.step_loop import StepLoop
from lorafleet_router.scheduler.core import Scheduler
from tests.support.simulation import make_sequence

CAPACITY = pb.Capacity(rows=2, blocks=8, block_tokens=16, prefill_tokens=16, context=32, pages=1, slots=1)


def test_a_heartbeat_is_one_step_and_times_a_request_that_it_starts():
    step_loop = StepLoop(Scheduler(CAPACITY), source_name=str)
    sent = []
    step_loop.send = sent.append
    step_loop.send_steps(even_empty=True)
    assert len(sent) == 1
    queue = step_loop.submit([[make_sequence(prompt=[5], max_length=4)]], every_token=False)
    step_loop.send_steps(even_empty=True)
    assert [len(step.starts) for step in sent] == [0, 1]
    assert queue.started >= queue.submitted
