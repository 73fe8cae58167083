"""Keys, tenants, the admin routes, and the commands that operators run."""

import contextlib
import gzip
import json
import queue
import select

import grpc
import pytest

from lorafleet_router.admission.tenants import Access
from lorafleet_router.config import Settings
from lorafleet_router.errors import RequestError, StartError
from tests.support.models import VOCAB, TinyModel, prompt
from tests.support.server import Server, assert_matches_peft, body, free_port, run_lorafleet, together, wait_for

TENANTS = """
[[tenants]]
name = "acme"
key = "secret-acme"
adapters = ["acme/*"]
max_concurrent_requests = 2

[[tenants]]
name = "zenith"
key = "secret-zenith"
adapters = ["zenith/*"]
weight = 3
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = TinyModel(tmp_path_factory.mktemp("operators"))
    for name in ("acme/one", "acme/two", "zenith/one", "spare"):
        model.add_adapter(name)
    return model


@pytest.fixture(scope="module")
def server(model):
    """Room for three adapters."""
    path = model.folder.parent / "tenants.toml"
    path.write_text(TENANTS, encoding="utf-8-sig", newline="\r\n")
    flags = ("--tenants", path, "--api-key", "secret-api", "--adapter-memory-fraction", 0.0009)
    with Server(model, *flags, faults=(), env={"LORAFLEET_ADMIN_KEY": "secret-admin"}) as server:
        yield server
        assert "secret-" not in server.log


def key(who):
    return {"Authorization": f"Bearer secret-{who}"}


def ask(server, who, name, ids=(5, 6, 7), **fields):
    return server.call("/v1/completions", body(name, list(ids), 4, **fields), key(who))


def admin(server, route, **fields):
    return server.call(f"/v1/{route}", fields or None, key("admin"))


def states(server):
    return {state["name"]: state for state in admin(server, "adapters")[1]["data"]}


def begin_upload(server, who, sent, declared=16_000_000):
    """A connection that has sent only the first bytes of its body."""
    return contextlib.closing(server.send("/v1/completions", b" " * sent, key(who) | {"Content-Length": declared}))


def test_a_tenant_at_its_cap_is_refused_before_its_body_or_message_is_read(server):
    with begin_upload(server, "acme", 100_000), begin_upload(server, "acme", 100_000):
        wait_for(lambda: server.metrics()["bytes_in_flight"] == 32_000_000)
        with begin_upload(server, "acme", 1) as third:
            assert third.getresponse().status == 429
        with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
            generate = channel.stream_unary("/lorafleet.v1.Inference/Generate")
            messages = queue.SimpleQueue()  # none is ever sent
            call = generate.future(iter(messages.get, None), metadata=[("authorization", "Bearer secret-acme")])
            assert call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            messages.put(None)
    wait_for(lambda: not server.metrics()["bytes_in_flight"])
    assert ask(server, "acme", None)[0] == 200


def test_stalled_uploads_hold_up_no_other_tenant_or_smaller_body_and_make_way_for_one_that_waits(server):
    large = json.dumps(body(None, [5], 1, user="x" * 2_000_000)).encode()
    with contextlib.ExitStack() as uploads:
        stalled = [uploads.enter_context(begin_upload(server, "zenith", 100_000)) for _ in range(6)]
        wait_for(lambda: server.metrics()["bytes_in_flight"] == 6 * 16_000_000)
        assert ask(server, "zenith", None)[0] == ask(server, "zenith", None, user="x" * 200_000)[0] == 200
        assert server.call("/v1/completions", gzip.compress(large), key("api") | {"Content-Encoding": "gzip"})[0] == 200
        assert server.metrics()["bytes_in_flight"] == 6 * 16_000_000
        # A chunked body may be of any size, so this tenant has no room for it until a stalled one has been cut off.
        assert server.call("/v1/completions", iter([large]), key("zenith"))[0] == 200
        [cut_off, *_], _, _ = select.select([connection.sock for connection in stalled], [], [], 60)
        assert cut_off.recv(100).startswith(b"HTTP/1.1 408")
    wait_for(lambda: not server.metrics()["bytes_in_flight"])


def test_a_grpc_message_that_is_missing_or_garbled_is_refused(server):
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        generate = channel.stream_unary("/lorafleet.v1.Inference/Generate")
        for messages in ([], [b"\xff" * 100_000]):
            call = generate.future(iter(messages), metadata=[("authorization", "Bearer secret-api")])
            assert call.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert server.metrics()["bytes_in_flight"] == 0


def test_each_route_needs_its_key(server):
    assert [ask(server, who, "spare")[0] for who in ("wrong", "api", "admin")] == [401, 200, 200]
    assert [server.status(path) for path in ("/v1/models", "/v1/models/spare", "/v1/adapters")] == [401] * 3
    assert server.status("/health") == 200
    assert [server.call("/v1/adapters", None, key(who))[0] for who in ("acme", "api", "admin")] == [403, 403, 200]
    assert server.call("/v1/unload_lora_adapter", {"lora_name": "spare"}, key("acme"))[0] == 403
    assert "api_token is not supported" in ask(server, "api", "spare", api_token="x")[1]["error"]["message"]


def test_without_an_admin_key_admin_routes_exist_only_on_loopback():
    Access(Settings("")).check_admin("", loopback=True)
    for access, loopback, status in (
        (Access(Settings("")), False, 404),
        (Access(Settings("", api_key="k")), True, 401),
    ):
        with pytest.raises(RequestError) as caught:
            access.check_admin("", loopback)
        assert caught.value.status == status


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TENANTS.replace("secret-zenith", "secret-acme"), "a key of its own"),
        (TENANTS.replace("weight", "wieght"), "wieght"),
        ('{"tenants": [{"name": "a", "key": "secret-a", "weight": 0}]}', r"tenants\[0\]\.weight"),
        (TENANTS.replace("secret-acme", " "), r"tenants\[0\]\.key"),
        ("", "tenants"),
    ],
)
def test_a_bad_tenants_file_is_explained_without_its_keys(tmp_path, text, message):
    (tmp_path / "tenants").write_text(text)
    with pytest.raises(StartError, match=message) as caught:
        Access(Settings("", tenants=str(tmp_path / "tenants")))
    assert "secret-" not in str(caught.value)


def test_a_tenant_cannot_use_list_or_detect_anothers_adapters_or_prefixes(model, server):
    status, answer = ask(server, "zenith", "zenith/one")
    assert status == 200
    _, listing = server.call("/v1/models", None, key("acme"))
    assert [entry["id"] for entry in listing["data"]] == ["base", "acme/one", "acme/two"]
    hidden = ask(server, "acme", "zenith/one")
    missing = ask(server, "acme", "acme/none")
    assert str(hidden).replace("zenith/one", "acme/none") == str(missing)
    blended = {"blend": {"acme/one": 1, "zenith/one": 1}}
    smuggled = '\0{"names": ["zenith/one"], "weights": [1], "strategy": "sum"}'
    for name, fields in (
        (f"zenith/one@{answer['system_fingerprint']}", {}),
        ("acme/../zenith/one", {}),
        (None, blended),
    ):
        assert ask(server, "acme", name, **fields)[0] == 404
    assert ask(server, "api", smuggled)[0] == 404
    assert server.call("/v1/models/zenith/one", None, key("acme"))[0] == 404

    usage = [ask(server, who, None, prompt(40))[1]["usage"] for who in ("acme", "zenith", "acme")]
    assert [one["prompt_tokens_details"]["cached_tokens"] for one in usage] == [0, 0, 32]


def test_a_tenants_cap_holds_for_it_alone_and_an_unload_waits_for_nobody(server):
    server.fault("hung-step")
    clients = [server.send("/v1/completions", body("acme/one", [5], 4), key("acme")) for _ in range(2)]
    clients.append(server.send("/v1/completions", body("zenith/one", [5], 4), key("zenith")))
    wait_for(lambda: sum(map(server.metrics().get, ("requests_waiting", "requests_running"))) == 3)
    assert ask(server, "acme", None)[0] == 429
    wait_for(lambda: states(server)["acme/one"]["digest"])
    assert admin(server, "adapters/unload", name="acme/one")[0] == 200
    server.fault("hung-step", on=False)
    assert [client.getresponse().status for client in clients] == [200] * 3
    server.wait_until_idle()


def test_the_list_of_adapters_is_whole_under_traffic(server):
    def call(number):
        if number % 2:
            return admin(server, "adapters")[0]
        return ask(server, "api", "acme/two" if number % 4 else "spare")[0]

    assert together(call, range(40)) == [200] * 40


def test_blends_are_served_and_bad_recipes_are_named(model, server):
    half = model.add_adapter("acme/half", seed=7, lora_alpha=4).name
    model.add_adapter("acme/whole", seed=7)
    assert_matches_peft(model, f"acme/{half}", [5, 6, 7], ask(server, "acme", "base", blend={"acme/whole": 0.25})[1])
    merged = {"ids": ["acme/whole"], "weights": [0.5]}  # LoRAX weighs both A and B
    assert_matches_peft(model, f"acme/{half}", [5, 6, 7], ask(server, "acme", None, merged_adapters=merged)[1])
    for name, fields, message in (
        (None, {"merged_adapters": merged | {"merge_strategy": "ties"}}, "density"),
        (None, {"merged_adapters": merged | {"weights": []}}, "1 ids and 0 weights"),
        (None, {"blend": {f"acme/one@{'0' * 64}": 1}}, "no name@digest"),
        (None, {"blend": {}}, "0 adapters"),
        ("acme/one", {"blend": {"acme/two": 1}}, "only one of"),
    ):
        status, answer = ask(server, "acme", name, **fields)
        assert status == 400
        assert message in answer["error"]["message"]


def test_vllms_routes_give_names_to_adapters_inside_the_sources_only(model, server):
    def load(name, path, **fields):
        return admin(server, "load_lora_adapter", lora_name=name, lora_path=str(path), **fields)

    assert load("live", model.adapters / "spare") == (200, "Success: LoRA adapter 'live' added successfully.")
    assert_matches_peft(model, "spare", [5, 6, 7], ask(server, "api", "live")[1])
    assert [load(name, "acme/two")[0] for name in ("live", "base")] == [400, 400]
    assert load("live", "acme/two", load_inplace=True)[0] == 200
    assert_matches_peft(model, "acme/two", [5, 6, 7], ask(server, "api", "live")[1])
    outside = (model.folder, "../spare", f"{model.adapters}/../model", "s3://other/x", "none")
    assert [load("x", path)[0] for path in outside] == [400, 400, 400, 400, 404]

    model.add_adapter("twice")
    assert [load(name, "twice", load_inplace=True)[0] for name in ("live", "second")] == [200, 200]
    assert admin(server, "unload_lora_adapter", lora_name="second")[0] == 200
    assert states(server)["live"]["tier"] == "device"
    resident = server.metrics()["adapters_resident"]
    assert [admin(server, "unload_lora_adapter", lora_name="live")[0] for _ in range(2)] == [200, 404]
    assert ask(server, "api", "live")[0] == 404
    assert server.metrics()["adapters_resident"] == resident - 1


def test_the_adapters_command_pins_and_shows_tier_traffic_and_errors(model, server):
    def adapters(*arguments):
        return run_lorafleet("adapters", *arguments, "--url", server.url, "--admin-key", "secret-admin")

    model.add_adapter("unused")
    model.copy_adapter("spare", "broken", r=3)
    assert [adapters("pin", name).returncode for name in ("spare", "acme/one")] == [0, 0]
    assert "pins must leave room" in adapters("pin", "acme/two").stderr
    for name in ("acme/two", "zenith/one", "broken"):
        ask(server, "api", name)
    found = states(server)
    tiers = {"spare": "device", "acme/one": "device", "acme/two": "disk", "unused": "source"}
    assert {name: found[name]["tier"] for name in tiers} == tiers
    assert found["spare"]["rank"] == 8
    assert found["spare"]["pinned"] is True
    assert found["unused"]["requests"] == 0
    assert found["spare"]["bytes"] >= 4 * 8 * 2 * 728
    assert found["acme/two"]["requests"] > 0
    assert "rank 3" in found["broken"]["last_error"]
    assert found["spare"]["digest"][:12] in adapters("list").stdout
    assert [adapters(action, "spare").returncode for action in ("unpin", "unload", "unload", "load")] == [0, 0, 1, 0]
    nowhere = f"http://127.0.0.1:{free_port()}"
    assert "is the server running" in run_lorafleet("adapters", "list", "--url", nowhere).stderr


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_check_compares_with_peft_or_says_why_it_cannot_be_served(model):
    flags = ("--device", "cpu", "--memory-limit", "50MiB", "--cache-dir", model.folder.parent / "cache")
    folder = model.add_adapter("checked", use_dora=True, vocab=VOCAB + 2)
    good = run_lorafleet("check", model.folder, folder, *flags)
    assert good.returncode == 0, good.stderr
    assert "rank 8" in good.stdout, good.stderr
    assert "It matches PEFT" in good.stdout, good.stderr
    bad = run_lorafleet("check", model.folder, model.copy_adapter("spare", "pissa", init_lora_weights="pissa"), *flags)
    assert bad.returncode == 1
    assert "init_lora_weights" in bad.stderr
    assert f"adapter {str(model.adapters / 'pissa')!r} cannot be served" in bad.stderr
    assert "Traceback" not in bad.stderr


@pytest.mark.slow
def test_check_with_dummy_weights_needs_only_a_config_and_says_that_it_compared_nothing(model, tmp_path):
    (tmp_path / "config.json").write_bytes((model.folder / "config.json").read_bytes())
    flags = ("--load-format", "dummy", "--device", "cpu", "--memory-limit", "50MiB", "--cache-dir", tmp_path / "cache")
    run = run_lorafleet("check", tmp_path, model.adapters / "spare", *flags)
    assert run.returncode == 0, run.stderr
    assert "It can be served" in run.stdout
    assert "No logits were compared" in run.stdout
