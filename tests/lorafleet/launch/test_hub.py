"""A model's download, by the Hub's own client, from a local server."""

import hashlib
import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

from tests.support.server import environment

COMMIT = "c" * 40
FILES = {
    "config.json": b"{}",
    "model.safetensors.index.json": json.dumps(
        {"weight_map": {"a": "layers-0.safetensors", "b": "rest[1].st"}}
    ).encode(),
    "layers-0.safetensors": b"a",
    "rest[1].st": b"b",
    "consolidated.safetensors": b"the same weights again",
}


class Hub(BaseHTTPRequestHandler):
    """As much of the Hugging Face Hub as a download needs, with `FILES` as its one model."""

    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        if "/tree/" in path:
            files = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in FILES.items()]
            data = json.dumps(files).encode()
        elif path.startswith("/api"):
            data = json.dumps({"id": "org/m", "sha": COMMIT, "siblings": [{"rfilename": n} for n in FILES]}).encode()
        else:
            data = FILES[path.rpartition("/")[2]]
        self.send_response(200)
        headers = {"Content-Length": len(data), "ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": COMMIT}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET


def test_the_files_that_the_index_names_are_downloaded_and_no_other_weights(tmp_path):
    program = "from lorafleet.launch import hub; print(hub.model_folder('org/m', hub.EVERYTHING))"
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = environment(HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}", HF_HOME=str(tmp_path), HF_HUB_OFFLINE="0")
        folder = Path(subprocess.check_output([sys.executable, "-c", program], env=env, text=True).strip())
        hub.shutdown()
    assert {path.name for path in folder.iterdir()} == set(FILES) - {"consolidated.safetensors"}


def test_a_hub_that_never_answers_leads_to_the_cached_model(tmp_path):
    repository = tmp_path / "hub/models--org--m"
    for path, text in (("refs/main", COMMIT), (f"snapshots/{COMMIT}/config.json", "{}")):
        (repository / path).parent.mkdir(parents=True)
        (repository / path).write_text(text)
    program = "from lorafleet.launch import hub; print(hub.model_folder('org/m', ['config.json']))"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        env = environment(HF_ENDPOINT=endpoint, HF_HOME=str(tmp_path), HF_HUB_OFFLINE="0", HF_HUB_ETAG_TIMEOUT="1")
        printed = subprocess.check_output([sys.executable, "-c", program], env=env, text=True, timeout=60)
    assert Path(printed.strip()) == repository / "snapshots" / COMMIT
