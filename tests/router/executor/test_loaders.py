"""What the router makes of machines that disagree about an adapter."""

import asyncio

import grpc
import pytest

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.errors import ShardError
from lorafleet_router.executor.loaders import Loaders

MISSING = ShardError(grpc.StatusCode.NOT_FOUND, "no such adapter")


class ScriptedNode:
    """A node's first shard, which gives these answers in turn."""

    def __init__(self, answers):
        self.answers = answers
        self.requests = []
        self.released = set()

    async def prepare_adapter(self, request, timeout):
        self.requests.append(request)
        answer = self.answers.pop(0)
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def release_adapter(self, digest, timeout):
        self.released.add(digest)


def prepare(*answers, **request):
    """There is a list of answers for each node. Returns the outcome, and the nodes."""
    nodes = [ScriptedNode(node_answers) for node_answers in answers]
    loaders = Loaders({f"m{i}:1": node for i, node in enumerate(nodes)})
    try:
        return asyncio.run(loaders.prepare(pb.PrepareRequest(name="x", **request), {"known"}, 1)), nodes
    except ShardError as error:
        return error, nodes


def test_each_machine_keeps_its_own_stamp_and_the_largest_part_counts():
    first, _ = prepare(
        [pb.PrepareReply(digest="d", stamp="s", pages=2)], [pb.PrepareReply(digest="d", stamp="t", pages=3)]
    )
    assert (first.digest, first.pages) == ("d", 3)
    same = [[pb.PrepareReply(unchanged=True, stamp=stamp)] for stamp in "st"]
    again, nodes = prepare(*same, stamp=first.stamp, digest="d")
    assert (again.unchanged, again.stamp) == (True, first.stamp)
    assert [node.requests[0].stamp for node in nodes] == ["s", "t"]


def test_files_that_changed_between_two_reads_are_read_again():
    reply, nodes = prepare([pb.PrepareReply(digest=d) for d in ("old", "new")], [pb.PrepareReply(digest="new")] * 2)
    assert reply.digest == "new"
    assert "old" in nodes[0].released


def test_a_machine_with_other_files_refuses_the_adapter_and_the_version_in_use_stays():
    error, nodes = prepare([pb.PrepareReply(unchanged=True)] * 2, [pb.PrepareReply(digest="new")] * 2, digest="known")
    assert "not the same on every machine" in str(error)
    assert [node.released for node in nodes] == [{"new"}, {"new"}]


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
