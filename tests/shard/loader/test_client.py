"""Which loader a shard kills when a call to it hangs."""

from unittest.mock import Mock

import grpc

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.loader.client import LoaderClient


def rpc_error(code):
    error = grpc.RpcError()
    error.code = lambda: code
    error.details = lambda: code.name
    error.trailing_metadata = tuple
    return error


def test_a_call_that_hung_in_one_loader_does_not_kill_the_next_but_a_new_call_does(tmp_path):
    client = LoaderClient(pb.Launch(sockets=str(tmp_path), shard=1, neighbours=[0, 1]))  # which starts no process
    first = client._process = Mock()
    second = Mock()

    def hang(request, **options):
        if client._process is first:  # another call's deadline has ended it
            client._process = second
            raise rpc_error(grpc.StatusCode.UNAVAILABLE)
        raise rpc_error(grpc.StatusCode.DEADLINE_EXCEEDED)

    client._stub = Mock(PrepareAdapter=hang)
    for kills in (0, 1):
        context = Mock(time_remaining=lambda: 10)
        client.prepare(pb.PrepareRequest(), context)
        context.abort.assert_called_once_with(grpc.StatusCode.DEADLINE_EXCEEDED, "DEADLINE_EXCEEDED")
        assert second.kill.call_count == kills
