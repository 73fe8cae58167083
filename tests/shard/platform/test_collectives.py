"""How the shards of a group meet, and what they send to each other."""

import socket

import pytest
import torch

from lorafleet_shard.platform import collectives


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
@pytest.mark.parametrize(("own", "known_as"), [("[::]", "127.0.0.1"), ("0.0.0.0", "::1")])
def test_a_machine_that_listens_everywhere_is_met_in_either_family_as_its_shards_are(own, known_as):
    first = collectives.Collectives(0, 2)
    port = first.open_rendezvous(f"{own}:1")
    with socket.create_connection((known_as, port), timeout=5) as connection:
        assert connection.getpeername()[1] == port


def test_interfaces_that_the_user_names_need_no_route_to_be_found(monkeypatch, tmp_path):
    joined = []
    monkeypatch.setattr(collectives.psutil, "net_if_addrs", dict)
    monkeypatch.setattr(collectives.dist, "init_process_group", lambda backend, **_: joined.append(backend))
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "chosen")
    collectives.Collectives(0, 2).join(str(tmp_path / "meeting"), None, torch.device("cpu"))
    assert joined == ["gloo"]


def test_only_the_first_shard_receives_the_logits(monkeypatch):
    """The server's tests of groups run the real collective. This one looks at who is sent what."""
    logits = torch.arange(14.0).view(2, 7)
    widths = [3, 2, 2]
    sent = []

    def gather(own, parts=None, *, dst):
        assert dst == 0
        sent.insert(0, own)
        if parts is not None:
            for part, arrived in zip(parts, sent, strict=True):
                part.copy_(arrived)

    monkeypatch.setattr(collectives.dist, "gather", gather)
    shares = logits.split(widths, 1)
    *others, first = (collectives.Collectives(shard, 3).gather(shares[shard], widths) for shard in (2, 1, 0))
    assert others == [None, None]
    assert torch.equal(first, logits)
