"""What the router makes of machines that disagree about an adapter."""

import asyncio

import grpc
import pytest

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.errors import ShardError
from lorafleet_router.executor.loaders import Loaders

MISSING = ShardError(grpc.StatusCode.NOT_FOUND, "no such adapter")


def prepare(*machines, **request):
    """Each machine is a list of its answers. Returns the outcome, and the calls that each machine got."""
    calls = [[] for _ in machines]

    def machine(answers, seen):
        async def ask(method, message, seconds):
            seen.append(message)
            answer = answers.pop(0) if method == "PrepareAdapter" else None
            if isinstance(answer, Exception):
                raise answer
            return answer

        return ask

    loaders = Loaders({f"m{i}:1": machine(own, calls[i]) for i, own in enumerate(machines)}, {"known": "x"})
    try:
        return asyncio.run(loaders.prepare(pb.PrepareRequest(name="x", **request), 1)), calls
    except ShardError as error:
        return error, calls


def released(calls):
    return [{call.digest for call in own if isinstance(call, pb.ReleaseRequest)} for own in calls]


def test_each_machine_keeps_its_own_stamp_and_the_largest_part_counts():
    first, _ = prepare(
        [pb.PrepareReply(digest="d", stamp="s", pages=2)], [pb.PrepareReply(digest="d", stamp="t", pages=3)]
    )
    assert (first.digest, first.pages) == ("d", 3)
    same = [[pb.PrepareReply(unchanged=True, stamp=stamp)] for stamp in "st"]
    again, calls = prepare(*same, stamp=first.stamp, digest="d")
    assert (again.unchanged, again.stamp) == (True, first.stamp)
    assert [own[0].stamp for own in calls] == ["s", "t"]


def test_files_that_changed_between_two_reads_are_read_again():
    reply, calls = prepare([pb.PrepareReply(digest=d) for d in ("old", "new")], [pb.PrepareReply(digest="new")] * 2)
    assert reply.digest == "new"
    assert "old" in released(calls)[0]


def test_a_machine_with_other_files_refuses_the_adapter_and_the_version_in_use_stays():
    error, calls = prepare([pb.PrepareReply(unchanged=True)] * 2, [pb.PrepareReply(digest="new")] * 2, digest="known")
    assert "not the same on every machine" in str(error)
    assert released(calls) == [{"new"}, {"new"}]


@pytest.mark.parametrize(
    ("first", "code", "message"),
    [
        (MISSING, "NOT_FOUND", "no such adapter"),
        (pb.PrepareReply(digest="d"), "INTERNAL", "on m1:1 alone: no such adapter"),
    ],
)
def test_an_adapter_that_one_machine_lacks_is_not_called_unknown(first, code, message):
    error, _ = prepare([first], [MISSING])
    assert (error.code.name, str(error)) == (code, message)
