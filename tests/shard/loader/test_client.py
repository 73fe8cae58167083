"""Which loader a shard kills when a call to it hangs."""

from unittest.mock import Mock

import grpc
import pytest

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.loader import client as client_module


def rpc_error(code):
    error = grpc.RpcError()
    error.code = lambda: code
    error.details = lambda: code.name
    error.trailing_metadata = tuple
    return error


@pytest.fixture
def client(tmp_path):
    """It has a loader that is starting."""
    client = client_module.LoaderClient(pb.Launch(sockets=str(tmp_path), shard=1, neighbours=[0, 1]))  # starts none
    client._process = Mock()
    client._stub = Mock()
    return client


def answer_a_ping(client):
    client.ping(pb.PingRequest(), Mock(time_remaining=lambda: 10))


def miss_a_deadline(client, meanwhile=lambda: None):
    def hang(request, **options):
        meanwhile()
        raise rpc_error(grpc.StatusCode.DEADLINE_EXCEEDED)

    client._stub.PrepareAdapter = hang
    context = Mock(time_remaining=lambda: 10)
    client.prepare(pb.PrepareRequest(), context)
    context.abort.assert_called_once_with(grpc.StatusCode.DEADLINE_EXCEEDED, "DEADLINE_EXCEEDED")


def test_a_call_that_hung_in_one_loader_does_not_kill_the_next_but_a_new_call_does(client):
    second = Mock()

    def replace_the_loader():
        client._process = second
        answer_a_ping(client)

    answer_a_ping(client)
    miss_a_deadline(client, meanwhile=replace_the_loader)
    second.kill.assert_not_called()
    miss_a_deadline(client)
    second.kill.assert_called_once()


def test_a_call_that_waited_for_the_loader_to_start_does_not_kill_it(client):
    miss_a_deadline(client)
    miss_a_deadline(client, meanwhile=lambda: answer_a_ping(client))
    client._process.kill.assert_not_called()


def test_a_loader_that_never_finishes_starting_is_killed_in_the_end(client, monkeypatch):
    monkeypatch.setattr(client_module, "START_SECONDS", 0)
    miss_a_deadline(client)
    client._process.kill.assert_called_once()
