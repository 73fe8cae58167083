import socket

import pytest
import torch

from lorafleet_shard import peers


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
@pytest.mark.parametrize(("own", "known_as"), [("[::]", "127.0.0.1"), ("0.0.0.0", "::1")])
def test_a_machine_that_listens_everywhere_is_met_in_either_family_as_its_shards_are(own, known_as):
    first = peers.Peers(0, 2)
    port = first.open_meeting(f"{own}:1")
    with socket.create_connection((known_as, port), timeout=5) as connection:
        assert connection.getpeername()[1] == port


def test_interfaces_that_the_user_names_need_no_route_to_be_found(monkeypatch, tmp_path):
    joined = []
    monkeypatch.setattr(peers.psutil, "net_if_addrs", dict)
    monkeypatch.setattr(peers.dist, "init_process_group", lambda backend, **_: joined.append(backend))
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "chosen")
    peers.Peers(0, 2).join(str(tmp_path / "meeting"), None, torch.device("cpu"))
    assert joined == ["gloo"]
