from array import array

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.executor.step_loop import StepLoop
from lorafleet_router.scheduler.sequence import BASE, Sequence

CAPACITY = pb.Capacity(rows=2, blocks=8, block_tokens=16, prefill_tokens=16, context=32, pages=1, slots=1)


def test_a_heartbeat_is_one_step_and_times_a_request_that_it_starts():
    engine = StepLoop(CAPACITY)
    sent = []
    engine.send = sent.append
    engine.send_steps(even_empty=True)
    assert len(sent) == 1
    queue = engine.submit([[Sequence(0, BASE, array("i", [5]), 4, pb.Sampling(), frozenset())]], every_token=False)
    engine.send_steps(even_empty=True)
    assert [len(step.starts) for step in sent] == [0, 1]
    assert queue.started >= queue.submitted
