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

# This is long so that the router's own deadlines always pass first. The router then ends the whole group.
TIMEOUT = timedelta(hours=2)


class Collectives:
    """One shard's side of the operations that all shards of a tensor-parallel group do together."""

    def __init__(self, shard: int = 0, num_shards: int = 1) -> None:
        self.shard = shard
        self.num_shards = num_shards
        self._store: Store | None = None

    def open_rendezvous(self, address: str) -> int:
        """Opens the store at which shards on several machines meet, and returns its port.

        Only the first shard does this. `address` is the HOST:PORT of its gRPC service.
        """
        host = _host(address)
        if host in ("0.0.0.0", "::") and socket.has_dualstack_ipv6():  # to gRPC, either means both families
            host = "127.0.0.1"
            listener = socket.create_server(("::", 0), family=socket.AF_INET6, dualstack_ipv6=True)
        else:
            listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port: int = listener.getsockname()[1]
        self._store = TCPStore(
            host, port, is_master=True, timeout=TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return port

    def join(self, rendezvous: str, router: str | None, device: torch.device) -> None:
        """Makes torch.distributed's process group, and returns once every shard has joined it.

        `rendezvous` is HOST:PORT, or the path of a new file if all shards are on one machine. `router` is the router's
        HOST:PORT, or None if it is on this machine.
        """
        store: Store
        if rendezvous.startswith("/"):
            remote_host = "127.0.0.1"
            store = FileStore(rendezvous, self.num_shards)
        else:
            # The route to the router is the better guide to the right network interface. The rendezvous may be on this
            # machine, whose own name often stands for its loopback address.
            if router and not ipaddress.ip_address(_host(router)).is_loopback:
                remote_host = _host(router)
            else:
                remote_host = _host(rendezvous)
            store = self._store or TCPStore(_host(rendezvous), int(rendezvous.rpartition(":")[2]), timeout=TIMEOUT)
        # Left alone, gloo takes whatever address the host's name has, which the others often cannot reach.
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[variable] = os.environ.get(variable) or _interface_towards(remote_host)
        is_gpu = device.type == "cuda"
        dist.init_process_group(
            "nccl" if is_gpu else "gloo",
            store=store,
            rank=self.shard,
            world_size=self.num_shards,
            timeout=TIMEOUT,
            device_id=device if is_gpu else None,
        )

    def all_reduce(self, x: Tensor) -> Tensor:
        """Replaces `x`, in place, by its sum over all shards."""
        if self.num_shards > 1:
            dist.all_reduce(x)
        return x

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Concatenates the shards' columns: from (rows, this shard's width) to (rows, the sum of `widths`)."""
        if self.num_shards == 1:
            return x
        padded = F.pad(x, (0, max(widths) - x.shape[1]))  # a collective needs one shape on all shards
        parts = padded.new_empty(self.num_shards, *padded.shape)
        dist.all_gather(list(parts), padded)
        return _concatenate(parts, widths)

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor | None:
        """As `all_gather`, but only the first shard gets the result. The others get None."""
        if self.num_shards == 1:
            return x
        padded = F.pad(x, (0, max(widths) - x.shape[1])) if x.shape[1] < max(widths) else x.contiguous()
        if self.shard != 0:
            dist.gather(padded, dst=0)
            return None
        parts = padded.new_empty(self.num_shards, *padded.shape)
        dist.gather(padded, list(parts), dst=0)
        return _concatenate(parts, widths)

    def broadcast(self, x: Tensor) -> Tensor:
        """Replaces `x`, in place, by the first shard's."""
        if self.num_shards > 1:
            dist.broadcast(x, 0)
        return x


def _concatenate(parts: Tensor, widths: Sequence[int]) -> Tensor:
    """(shards, rows, the largest width) to (rows, the sum of the widths)."""
    return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)


def _host(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def _interface_towards(host: str) -> str:
    """The name of the network interface through which this machine reaches `host`."""
    family, _, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # this only looks the route up, and sends nothing
        local_address = probe.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == local_address for entry in addresses):
            return name
    raise ModelError(f"no network interface leads to {host}; name one in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME")
