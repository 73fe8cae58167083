"""Shards that `lorafleet shard` runs, with a router that attaches to them."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
import psutil
import pytest
from safetensors.torch import load_file, save_file

from lorafleet.launch.launcher import fetch_model
from lorafleet_proto import credentials, shard_pb2_grpc
from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.config import Settings
from tests.server.test_shards import SMALL, assert_all_match, shard_pids
from tests.support.models import prompt
from tests.support.server import LORAFLEET, TOKENIZERS, Server, environment, free_port, wait_for

SECRET = "sésame ouvre-toi"
SECRETS = {"LORAFLEET_SHARD_SECRET": SECRET}
REQUESTS = [(name, prompt(9, seed), 4) for seed, name in enumerate([None, "a", "b", "c"])]


class Machine:
    def __init__(self, folder, *flags, host="127.0.0.1", port=None, command=LORAFLEET):
        self._scratch = tempfile.TemporaryDirectory()
        scratch = Path(self._scratch.name)
        self.port = port or free_port()
        self.address = f"{host}:{self.port}"
        self.log = scratch / "log"
        (scratch / "tokenizers").symlink_to(TOKENIZERS.name)
        arguments = [*command, "shard", folder, "--host", host, "--port", self.port, "--cache-dir", scratch, *flags]
        with self.log.open("wb") as log:
            env = environment(TMPDIR=str(scratch), **SECRETS)
            self.process = subprocess.Popen(list(map(str, arguments)), env=env, stdout=log, stderr=log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        print(self.log.read_text(errors="replace")[-3000:])
        self._scratch.cleanup()

    @property
    def shards(self):
        return psutil.Process(self.process.pid).children()

    def wait_until_ready(self):
        wait_for(lambda: "Ready for a router" in self.log.read_text())
        return self


def router(model, *addresses, flags=(), env=SECRETS, **options):
    attach = [part for address in addresses for part in ("--shard-address", address)]
    return Server(model, *attach, *SMALL, *flags, env=env, **options)


def failure(server):
    with server:
        assert server.process.wait(90) == 1
        return server.log.strip().rpartition("\n")[2]


@pytest.fixture(scope="module")
def machine(tiny):
    with Machine(tiny.folder) as running:
        yield running.wait_until_ready()


def test_a_router_waits_for_its_machine_and_loses_nothing_when_that_comes_back_with_an_empty_disk(tiny):
    port = free_port()
    with router(tiny, f"127.0.0.1:{port}", flags=["--step-timeout", 5], wait=False) as server:
        wait_for(lambda: "Waiting for the shard at" in server.log)
        assert (server.status("/live"), server.status("/health")) == (200, 503)
        with Machine(tiny.folder, "--num-shard", 2, port=port) as first:
            server.wait_until_healthy()
            assert sorted(shard_pids(server)) == sorted(shard.pid for shard in first.shards)
            assert not psutil.Process(server.process.pid).children()
            assert_all_match(server, tiny, REQUESTS)
            choices = {"structured_outputs": {"choice": ["fox", "dog"]}, "ignore_eos": False}
            assert server.complete("a", "Hello", 8, **choices)["choices"][0]["text"] in ("fox", "dog")

            expected = server.tokens("a", prompt(5), 400)
            stream = server.stream("a", prompt(5), 400).read(2)
            frozen = first.shards[1]
            frozen.suspend()
            wait_for(lambda: not frozen.is_running())
            stream.read(len(stream.tokens) + 100)
            orphans = first.shards
        wait_for(lambda: not any(shard.is_running() and shard.status() != "zombie" for shard in orphans))
        wait_for(lambda: server.status("/health") == 503)
        assert server.metrics()["requests_waiting"] == 1
        with Machine(tiny.folder, "--num-shard", 2, port=port) as second:
            assert stream.read().tokens == expected
            second.process.terminate()  # it stays for as long as its router does
            assert_all_match(server, tiny, REQUESTS)
            server.process.terminate()
            assert second.process.wait(20) == 0


def test_only_the_secret_opens_the_machine_and_its_shards_and_only_to_one_router(tiny, machine):
    assert "another --shard-secret" in failure(
        router(tiny, machine.address, env={"LORAFLEET_SHARD_SECRET": "guess"}, wait=False)
    )
    assert "needs --shard-secret" in failure(router(tiny, machine.address, env={}, wait=False))
    assert not machine.shards
    with router(tiny, machine.address) as server:
        [port] = {c.laddr.port for c in machine.shards[0].net_connections() if c.status == psutil.CONN_LISTEN}
        with grpc.insecure_channel(f"127.0.0.1:{port}") as shard, grpc.insecure_channel(machine.address) as door:
            stub = shard_pb2_grpc.ShardStub(shard)
            run = shard_pb2_grpc.MachineStub(door).Run
            for call in (
                lambda secret: stub.ListAdapters(pb.ListRequest(), metadata=secret, timeout=20),
                lambda secret: next(stub.Step(iter([pb.StepRequest()]), metadata=secret, timeout=20)),
                lambda secret: next(run(pb.RunRequest(), metadata=secret, timeout=20)),
            ):
                for secret in ("", "guess"):
                    with pytest.raises(grpc.RpcError) as error:
                        call(credentials(secret))
                    assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED
            assert stub.ListAdapters(pb.ListRequest(), metadata=credentials(SECRET), timeout=20).names
        with router(tiny, machine.address, wait=False) as rival:
            wait_for(lambda: "serves another router" in rival.log)
        assert_all_match(server, tiny, REQUESTS)
        assert server.metrics()["shard_restarts_total"] == 0
        assert SECRET not in server.log + " ".join(machine.shards[0].cmdline())
    wait_for(lambda: not machine.shards)


def test_a_shard_without_a_secret_does_not_start(tiny):
    run = subprocess.run([*LORAFLEET, "shard", tiny.folder], env=environment(), capture_output=True, check=False)
    assert (run.returncode, b"needs --shard-secret" in run.stderr) == (1, True)


def test_a_signal_during_the_download_ends_a_machine_at_once_and_leaves_nothing(tiny):
    slow = "lambda *_, **__: (print('downloading', flush=True), __import__('time').sleep(300))"
    program = f"from lorafleet import cli, launcher; launcher.fetch_model = {slow}; cli.main()"
    with Machine(tiny.folder, command=(sys.executable, "-c", program)) as machine:
        wait_for(lambda: "downloading" in machine.log.read_text())
        machine.process.terminate()
        assert machine.process.wait(20) == 0
        assert not list(machine.log.parent.glob("*-*"))


def test_a_router_needs_no_weights_even_where_it_has_their_index(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "text", ignore=shutil.ignore_patterns("*.safetensors"))
    assert (folder / "model.safetensors.index.json").exists()
    found = fetch_model(Settings(str(folder)), weights=False, digests=True)
    assert (bool(found.config_digest), found.weights_digest) == (True, "")


def test_a_machine_with_another_model_is_refused(tiny, machine, tmp_path):
    other = shutil.copytree(tiny.folder, tmp_path / "other")
    path = min(other.glob("*.safetensors"))
    save_file({name: tensor + 0.01 for name, tensor in load_file(path).items()}, path)
    assert "its weights differ" in failure(router(None, machine.address, flags=[other], wait=False))
    path = other / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rms_norm_eps": 0.1}))
    assert "its config.json differs" in failure(router(None, machine.address, flags=[other], wait=False))


def test_a_machine_of_another_release_is_refused(tiny):
    old = "import lorafleet_proto as p; p.protocol = lambda: '0.0.1-abc'; from lorafleet.cli import main; main()"
    with Machine(tiny.folder, command=(sys.executable, "-c", old)) as machine:
        assert "speaks protocol '0.0.1-abc'" in failure(router(tiny, machine.address, wait=False))


@contextlib.contextmanager
def other_network():
    """(the words that run a command there, its address). Where no namespace may be made, that is loopback."""
    name = f"lorafleet-{os.getpid()}"
    near = f"lf{os.getpid()}"
    prefix = f"198.18.{os.getpid() % 256}"  # set aside for tests, so no real network is shadowed
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name], check=False).returncode:
        yield (), "127.0.0.1"
        return
    try:
        for line in (
            f"link add {near} type veth peer name far netns {name}",
            f"addr add {prefix}.1/30 dev {near}",
            f"link set {near} up",
            f"-n {name} addr add {prefix}.2/30 dev far",
            f"-n {name} link set far up",
            f"-n {name} link set lo up",
        ):
            subprocess.run(["ip", *line.split()], check=True)
        yield ("ip", "netns", "exec", name), f"{prefix}.2"
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


def test_a_group_spans_two_networks(tiny):
    with (
        other_network() as (there, host),
        Machine(tiny.folder, host=host, command=(*there, *LORAFLEET)) as machine,
        router(tiny, machine.address, flags=["--num-shard", 3]) as server,
    ):
        assert len(psutil.Process(server.process.pid).children()) == 2
        assert_all_match(server, tiny, REQUESTS)
        expected = server.tokens("b", prompt(5), 200)
        stream = server.stream("b", prompt(5), 200).read(2)
        machine.shards[0].send_signal(signal.SIGKILL)
        assert stream.read().tokens == expected
        assert f"at {machine.address}, shard 0 was killed by SIGKILL" in server.log
