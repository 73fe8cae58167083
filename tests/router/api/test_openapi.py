"""What holds for every HTTP route: its description, its request id, and no 5xx."""

import subprocess
import sys
from pathlib import Path

import pytest

from lorafleet_router.api.openai.requests import ChatBody
from tests.support.server import Server, body, wait_for


def test_the_description_has_the_routes_and_the_validating_types(server):
    status, document = server.call("/openapi.json")
    assert (status, document["openapi"]) == (200, "3.1.0")
    assert document["components"]["schemas"]["ChatBody"]["properties"].keys() == set(ChatBody.__struct_fields__)
    operations = [(method, operation) for path in document["paths"].values() for method, operation in path.items()]
    assert len(operations) > 20
    for method, operation in operations:
        assert operation["summary"]
        assert ("requestBody" in operation) == (method == "post")


@pytest.mark.slow
def test_schemathesis_finds_no_5xx(tiny, tmp_path):
    """On a server of its own, where a request with no length ends soon and the admin routes disturb nobody."""
    with Server(tiny, "--max-total-tokens", 48) as server:
        options = "--checks not_a_server_error --phases fuzzing --max-examples 15 --seed 6 --generation-database none"
        schemathesis = Path(sys.executable).with_name("schemathesis")
        command = [schemathesis, "run", f"{server.url}/openapi.json", *options.split()]
        run = subprocess.run([*command, "--suppress-health-check", "all"], cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout[-5000:] + run.stderr[-2000:]
        assert server.metrics()["generated_tokens_total"] > 0
        assert server.metrics()["shard_restarts_total"] == 0
        assert "Traceback" not in server.log


def test_request_ids_are_echoed_and_logged(server):
    def echoed(fields, given):
        response = server.send("/v1/completions", fields, {"X-Request-Id": given} if given else {}).getresponse()
        response.read()
        return response.headers["X-Request-Id"]

    for fields, given, status in ((body("a", "Hi", 2, stream=True), "job/7", 200), ({}, "job/8", 400)):
        assert echoed(fields, given) == given
        wait_for(lambda line=f"Request {given}: POST '/v1/completions' {status} in ": line in server.log)
    made = {echoed({}, given) for given in (None, None, "two words", "é", "x" * 129)}
    assert sorted(map(len, made)) == [32] * 5
