"""`lorafleet batch`: the files that it reads, the results that it writes, and when it retries."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from lorafleet.cli import batch, parse
from lorafleet.cli.batch import Totals
from lorafleet.cli.batch.results import ResultFile
from lorafleet_router.errors import StartError
from tests.support.server import body, free_port

OK = (200, {"choices": []})
OVERLOADED = (429, {"error": {"message": "busy"}})
AWAY = (503, {"error": {"message": "starting"}})
ADAPTER_AWAY = (503, {"error": {"message": "its bucket is away", "param": "model", "code": "no_adapter"}})
DROPPED = (None, None)
REFUSED = (400, {"error": {"message": "too long", "type": "invalid_request_error"}})
WRONG_KEY = (401, {"error": {"message": "wrong key"}})


def line(name, fields, url="/v1/completions"):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": fields}, ensure_ascii=False)


def results(path):
    return {result["id"]: result for result in map(json.loads, path.read_bytes().splitlines())}


class ScriptedHandler(BaseHTTPRequestHandler):
    """Answers with the next status and body of its server's `script`, and with OK once that has run out."""

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        status, answer = self.server.script.pop(0) if self.server.script else OK
        if status:
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())


@pytest.fixture
def scripted():
    with HTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.script = []
        server.bodies = []
        server.url = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield server
        server.shutdown()


@pytest.fixture
def delays(monkeypatch):
    """Notes each wait between attempts, and skips it."""
    noted = []

    async def note(seconds):
        noted.append(seconds)

    monkeypatch.setattr(asyncio, "sleep", note)
    return noted


def run_bytes(scripted, folder, data, **options):
    (folder / "in").write_bytes(data)
    return batch.run(folder / "in", folder / "out", scripted.url, None, 1, **options)


def run_lines(scripted, folder, count, **options):
    text = "\n".join(line(str(number), {"prompt": number}) for number in range(count))
    return run_bytes(scripted, folder, text.encode(), **options)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_each_line_gets_one_result_and_a_bad_one_stops_nothing(server, tmp_path, encoding, newline):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "stream": True}
    lines = [
        line("é\u2028", body("a", "Ça", 5)),
        "",
        line("chat", chat, "/v1/chat/completions"),
        "{cut",
        "[1]",
        line("chat", chat),
        line("gone", body("nobody", "Hi", 1)),
        line("x", {}, "/v1/adapters/unload"),
        line("y", 3),
    ]
    source = tmp_path / "in"
    source.write_text("\n".join(lines), encoding, newline=newline)
    for _ in range(2):  # the second run finds nothing to do
        assert batch.run(source, tmp_path / "out", f"{server.url}/v1/", None, 3) == Totals(succeeded=2, failed=6)
        assert len((tmp_path / "out").read_bytes().splitlines()) == 8
    found = results(tmp_path / "out")
    first = found["batch_req_1"]
    assert (first["custom_id"], first["response"]["status_code"], first["error"]) == ("é\u2028", 200, None)
    assert first["response"]["body"]["choices"][0]["token_ids"] == server.tokens("a", "Ça", 5)
    assert found["batch_req_3"]["response"]["body"]["object"] == "chat.completion"
    for number, words in {4: "line 4: it is not valid JSON", 6: "same custom_id", 7: "not exist", 8: "url"}.items():
        assert words in found[f"batch_req_{number}"]["error"]["message"]


def test_what_is_not_a_lines_fault_stops_the_run_and_records_nothing(server, tmp_path):
    text = line("a", body("a", "Hi", 1))
    source = tmp_path / "in"
    source.write_text(text)
    notes = tmp_path / "notes"
    notes.write_text("my notes")
    cut = tmp_path / "cut"
    cut.write_bytes("é".encode("utf-16") + b"x")
    for arguments, message in [
        ((cut, tmp_path / "out", server.url), "begins as UTF-16"),
        ((source, tmp_path / "out", f"127.0.0.1:{free_port()}"), "gave no answer"),
        ((source, tmp_path / "out", f"{server.url}/wrong"), "status 404"),
        ((source, source, server.url), "same file"),
        ((source, notes, server.url), "not a batch's result"),
        ((tmp_path / "missing", tmp_path / "out", server.url), "not a file"),
    ]:
        with pytest.raises(StartError, match=message):
            batch.run(*arguments, None, 2)
    assert (source.read_text(), notes.read_text(), (tmp_path / "out").read_text()) == (text, "my notes", "")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]
)
def test_a_file_reads_however_it_was_saved(scripted, tmp_path, mark, encoding, newline):
    prompts = ["Ça 上 \u2028 😀", "Hi"]  # in UTF-16, one of the bytes of 上 is that of a line feed
    lines = ["", line("a", {"prompt": prompts[0]}), " ", line("b", {"prompt": prompts[1]}), ""]
    summary = run_bytes(scripted, tmp_path, (mark + newline.join(lines)).encode(encoding))
    assert summary == Totals(succeeded=2, failed=0)
    assert [sent["prompt"] for sent in scripted.bodies] == prompts
    assert list(results(tmp_path / "out")) == ["batch_req_2", "batch_req_4"]


def test_files_with_byte_order_marks_may_be_joined(scripted, tmp_path):
    data = b"".join(f"{line(name, {})}\n".encode("utf-8-sig") for name in "ab")
    assert run_bytes(scripted, tmp_path, data) == Totals(succeeded=2, failed=0)


@pytest.mark.parametrize("damaged", [line("a", {"prompt": "é"}).encode("latin-1"), b"\0\0\0\0", b"{\0}\0x", b"\xff"])
def test_a_damaged_first_line_spoils_no_other(scripted, tmp_path, damaged):
    summary = run_bytes(scripted, tmp_path, damaged + b"\n" + line("b", {"prompt": "é"}).encode())
    assert summary == Totals(succeeded=1, failed=1)
    assert results(tmp_path / "out")["batch_req_1"]["error"]["code"] == "invalid_line"
    assert [sent["prompt"] for sent in scripted.bodies] == ["é"]


def test_a_server_that_stays_away_for_a_minute_stops_the_run(scripted, delays, tmp_path):
    scripted.script = [AWAY] * 20
    with pytest.raises(StartError, match=r"gave no answer \(status 503: starting\)"):
        run_lines(scripted, tmp_path, 1)
    for delay, middle in zip(delays, [0.25, 0.5, 1, 2, 4, *[8] * 7], strict=True):
        assert 0.5 * middle <= delay <= 1.5 * middle
    assert results(tmp_path / "out") == {}


def test_an_overloaded_server_is_retried_for_as_long_as_it_lasts(scripted, delays, tmp_path):
    scripted.script = [*[AWAY] * 10, *[OVERLOADED] * 30, *[AWAY] * 7]  # each absence is under a minute
    assert run_lines(scripted, tmp_path, 1) == Totals(succeeded=1, failed=0)
    assert len(delays) == 47


def test_an_adapter_that_stays_away_fails_only_its_own_line(scripted, delays, tmp_path):
    scripted.script = [ADAPTER_AWAY] * 7
    assert run_lines(scripted, tmp_path, 2) == Totals(succeeded=1, failed=1)
    assert results(tmp_path / "out")["batch_req_1"]["error"] == {"code": "no_adapter", "message": "its bucket is away"}
    assert len(delays) == 6


def test_a_lost_connection_is_retried_only_once_there_is_a_result(scripted, delays, tmp_path):
    scripted.script = [DROPPED, OK, DROPPED, DROPPED]
    with pytest.raises(StartError, match="gave no answer"):
        run_lines(scripted, tmp_path, 2)
    assert run_lines(scripted, tmp_path, 2) == Totals(succeeded=2, failed=0)
    assert len(delays) == 2


def outcomes(path):
    """Each line's custom_id, and whether it succeeded."""
    return [(result["custom_id"], not result["error"]) for result in map(json.loads, path.read_bytes().splitlines())]


def test_a_retry_sends_only_what_failed_and_leaves_one_result_for_each_request(scripted, tmp_path):
    stored = tmp_path / "stored"
    stored.write_text(  # an earlier run's, with a line that has been mended since
        '{"id": "batch_req_1", "custom_id": "0", "response": {"status_code": 500}, "error": {"code": "server_error"}}\n'
        '{"id": "batch_req_2", "custom_id": "1", "response": {"status_code": 200}, "error": null}\n'
        '{"id": "batch_req_3", "custom_id": null, "response": null, "error": {"code": "invalid_line"}}\n'
        '{"id": "batch_req_4", "custom_id": "3", "response": {"status_code": 400}, "error": {"code": "too_long"}}\n'
        '{"id": "batch_req_9", "custom_id": "other", "response": {"status_code": 400}, "error": {"code": "too_long"}}\n'
    )
    stored.chmod(0o640)
    (tmp_path / "out").symlink_to(stored)
    scripted.script = [OK, OK, REFUSED]
    assert run_lines(scripted, tmp_path, 4, retry_failed=True) == Totals(succeeded=3, failed=1)
    assert [sent["prompt"] for sent in scripted.bodies] == [0, 2, 3]
    assert outcomes(stored) == [("1", True), ("other", False), ("0", True), ("2", True), ("3", False)]
    assert stored.stat().st_mode & 0o777 == 0o640
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out", "stored"]


@pytest.mark.parametrize("killed", [False, True])
def test_an_interrupted_retry_loses_no_result(scripted, tmp_path, monkeypatch, killed):
    scripted.script = [REFUSED, OK, REFUSED, OK, WRONG_KEY]
    run_lines(scripted, tmp_path, 3)
    with monkeypatch.context() as patch:
        if killed:  # a process that is killed has no chance to tidy up
            patch.setattr(ResultFile, "remove_replaced_lines", lambda _: None)
        with pytest.raises(StartError, match="wrong key"):
            run_lines(scripted, tmp_path, 3, retry_failed=True)
    latest = [("1", True), ("2", False), ("0", True)]
    assert outcomes(tmp_path / "out") == ([("0", False), *latest] if killed else latest)

    assert run_lines(scripted, tmp_path, 3) == Totals(succeeded=2, failed=1)
    assert (outcomes(tmp_path / "out"), len(scripted.bodies)) == (latest, 5)
    assert run_lines(scripted, tmp_path, 3, retry_failed=True) == Totals(succeeded=3, failed=0)
    assert outcomes(tmp_path / "out") == [("1", True), ("0", True), ("2", True)]


def test_a_failed_line_fails_the_command_only_with_its_flag(scripted, tmp_path, capsys):
    def command(*flags):
        argv = ["batch", str(tmp_path / "in"), str(tmp_path / "out"), "--url", scripted.url, *flags]
        _, settings, arguments = parse(argv, {})
        arguments.run(settings, arguments)

    (tmp_path / "in").write_text(line("a", {}))
    scripted.script = [REFUSED]
    command()
    with pytest.raises(StartError, match="--retry-failed"):
        command("--fail-on-error")
    command("--fail-on-error", "--retry-failed")
    assert [printed.split()[0] for printed in capsys.readouterr().out.splitlines()] == ["0", "0", "1"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_ordinary_json_is_told_that_it_is_not_json_lines(scripted, tmp_path, encoding):
    texts = [line(name, {}) for name in "ab"]
    requests = [json.loads(text) for text in texts]
    for text, found in [
        (json.dumps(requests), "one JSON array"),
        (f"\n {json.dumps(requests, indent=2)}\r\n\r\n", "one JSON array"),
        ("[" + ",\n".join(texts) + "]", "one JSON array"),
        ("\n".join(json.dumps(request, indent=2) for request in requests), "span several lines"),
    ]:
        with pytest.raises(StartError, match=f"{found}, not JSON Lines"):
            run_bytes(scripted, tmp_path, text.encode(encoding))
    assert not (tmp_path / "out").exists()
    assert run_bytes(scripted, tmp_path, "\n".join(["[1]", *texts]).encode(encoding)) == Totals(succeeded=2, failed=1)
