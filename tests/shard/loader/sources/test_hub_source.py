"""How the Hub's adapters are found with few calls, and what its refusals become."""

import json
import math

import pytest
from huggingface_hub import constants

from lorafleet_shard.errors import AdapterError, SourceError
from lorafleet_shard.loader.sources import CONFIG, WEIGHTS, hub

COMMIT = "c" * 40
FILES = {CONFIG: b"{}", WEIGHTS[0]: b"weights"}


@pytest.fixture
def source(remote, tmp_path, monkeypatch):
    """The Hub has `org/tuned`. `remote.refusals` has answers for the paths that start with its keys."""

    def answer(method, path):
        if refusal := next((found for start, found in remote.refusals.items() if path.startswith(start)), None):
            return refusal
        if "org/tuned" not in path:
            return 404, b"", {"X-Error-Code": "RepoNotFound"}
        if path.startswith("/api"):
            files = [{"rfilename": name, "size": len(data)} for name, data in FILES.items()]
            return 200, json.dumps({"id": "org/tuned", "sha": COMMIT, "siblings": files}).encode(), {}
        return 200, FILES[path.rpartition("/")[2]], {"ETag": "e", "X-Repo-Commit": COMMIT}

    remote.answer = answer
    remote.refusals = {}
    monkeypatch.setattr(constants, "ENDPOINT", remote.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", remote.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    return hub.HubSource(tmp_path)


@pytest.fixture
def cached(tmp_path):
    repository = tmp_path / "hub/models--org--tuned"
    files = {f"snapshots/{COMMIT}/{name}": data for name, data in FILES.items()} | {"refs/main": COMMIT.encode()}
    for path, data in files.items():
        (repository / path).parent.mkdir(parents=True, exist_ok=True)
        (repository / path).write_bytes(data)


def fetch(source, name):
    return source.look(name).read_all(1000)


@pytest.mark.parametrize("start", ["/api", "/org"])
@pytest.mark.parametrize(
    ("headers", "seconds"), [({"RateLimit": '"api";r=0;t=200'}, 200), ({"Retry-After": 90}, 90), ({}, 60)]
)
def test_after_a_429_no_name_is_asked_for_until_the_limit_ends(remote, source, monkeypatch, start, headers, seconds):
    remote.refusals[start] = (429, b"", headers)
    with pytest.raises(SourceError, match="rate limit"):
        fetch(source, "org/tuned")
    assert sum(path.startswith(start) for _, path in remote.requests) == 1
    remote.requests.clear()
    remote.refusals.clear()
    with pytest.raises(SourceError, match="rate limit") as refusal:
        source.look("org/another")
    assert seconds - 10 < refusal.value.retry_after <= seconds
    assert remote.requests == []

    later = hub.time.time() + seconds
    monkeypatch.setattr(hub.time, "time", lambda: later)
    assert fetch(source, "org/tuned") == FILES


def test_a_commit_and_a_misspelt_name_are_looked_up_once_and_a_branch_each_time(remote, source):
    for _ in range(3):
        assert source.look(f"org/tuned@{COMMIT}").trust_seconds == math.inf
        assert source.look("org/tunde") is None
    assert len(remote.requests) == 2
    assert [source.look("org/tuned").trust_seconds for _ in range(2)] == [60, 60]
    assert len(remote.requests) == 4


@pytest.mark.parametrize(
    ("start", "status", "code"),
    [("/org", 403, "GatedRepo"), ("/org", 401, "GatedRepo"), ("/org", 403, ""), ("/api", 403, "GatedRepo")],
)
def test_a_gated_adapter_is_refused_with_the_cure_and_not_asked_for_again_at_once(remote, source, start, status, code):
    remote.refusals[start] = (status, b"", {"X-Error-Code": code})
    for _ in range(2):
        remote.requests.clear()
        with pytest.raises(AdapterError, match="accept its terms"):
            fetch(source, "org/tuned")
    assert remote.requests == []


def test_files_in_the_hubs_cache_are_not_downloaded(remote, source, cached):
    assert fetch(source, "org/tuned") == FILES
    assert len(remote.requests) == 1


def test_offline_the_hubs_cache_is_the_source(remote, source, cached, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch(source, "org/tuned") == fetch(source, f"org/tuned@{COMMIT}") == FILES
    assert [source.look(name) for name in ("org/tunde", "org/tuned@v2", "org/tu--ned")] == [None] * 3
    assert remote.requests == []
