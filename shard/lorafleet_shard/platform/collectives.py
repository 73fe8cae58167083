"""The collectives among a group's shards: NCCL or RCCL on GPUs, gloo on CPUs. For a lone shard they do nothing."""

import ipaddress
import os
import socket
from collections.abc import Sequence
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from lorafleet_shard.errors import ModelError

# The router's deadlines come first, and it ends the whole group.
PATIENCE = timedelta(hours=2)


class Collectives:
    """One shard's side of the operations that all shards of a tensor-parallel group do together."""

    def __init__(self, shard: int = 0, num_shards: int = 1) -> None:
        self.shard = shard
        self.num_shards = num_shards
        self._store: Store | None = None

    def open_rendezvous(self, address: str) -> int:
        """For the first shard of a group that spans machines, given its own address. Returns the port."""
        host = _host(address)
        if host in ("0.0.0.0", "::") and socket.has_dualstack_ipv6():  # to gRPC, either means both families
            host = "127.0.0.1"
            listener = socket.create_server(("::", 0), family=socket.AF_INET6, dualstack_ipv6=True)
        else:
            listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port: int = listener.getsockname()[1]
        self._store = TCPStore(
            host, port, is_master=True, timeout=PATIENCE, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return port

    def join(self, meeting: str, router: str | None, device: torch.device) -> None:
        """`meeting` is HOST:PORT, or the path of a new file if all shards are on one machine.

        `router` is its HOST:PORT, unless it is on this machine.
        """
        store: Store
        if meeting.startswith("/"):
            host = "127.0.0.1"
            store = FileStore(meeting, self.num_shards)
        else:
            # Where it can, it goes by the router: a machine's own name often stands for its loopback address.
            host = _host(router if router and not ipaddress.ip_address(_host(router)).is_loopback else meeting)
            store = self._store or TCPStore(_host(meeting), int(meeting.rpartition(":")[2]), timeout=PATIENCE)
        # Left alone, gloo takes whatever address the host's name has, which the others often cannot reach.
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[variable] = os.environ.get(variable) or _interface_towards(host)
        backend, own = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        dist.init_process_group(
            backend, store=store, rank=self.shard, world_size=self.num_shards, timeout=PATIENCE, device_id=own
        )

    def all_reduce(self, x: Tensor) -> Tensor:
        """In place."""
        if self.num_shards > 1:
            dist.all_reduce(x)
        return x

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Every shard's columns, given how many each has."""
        if self.num_shards == 1:
            return x
        padded = F.pad(x, (0, max(widths) - x.shape[1]))
        parts = padded.new_empty(self.num_shards, *padded.shape)
        dist.all_gather(list(parts), padded)
        return _join(parts, widths)

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor | None:
        """As `all_gather`, but the other shards only send theirs, and get None."""
        if self.num_shards == 1:
            return x
        padded = F.pad(x, (0, max(widths) - x.shape[1])) if x.shape[1] < max(widths) else x.contiguous()
        if self.shard != 0:
            dist.gather(padded, dst=0)
            return None
        parts = padded.new_empty(self.num_shards, *padded.shape)
        dist.gather(padded, list(parts), dst=0)
        return _join(parts, widths)

    def broadcast(self, x: Tensor) -> Tensor:
        """In place."""
        if self.num_shards > 1:
            dist.broadcast(x, 0)
        return x


def _join(parts: Tensor, widths: Sequence[int]) -> Tensor:
    """(shards, rows, the largest width) to (rows, the sum of the widths)."""
    return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)


def _host(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def _interface_towards(host: str) -> str:
    family, _, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # this only looks the route up, and sends nothing
        own = probe.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == own for entry in addresses):
            return name
    raise ModelError(f"no network interface leads to {host}; name one in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME")
