"""`-hf` against a mock of the hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from bonsai_run.errors import BonsaiError
from bonsai_run.file_hub import choose_file
from bonsai_run.model import DEMO
from tests.test_cli import ANSWER, QUESTION, cli

PACKS = ["Q2_0", "Q2_0_g64", "Q2_g64", "PQ2_0", "PTQ1_0", "PTQ1_0-mtp", "Q1_0"]
OTHERS = ["README.md", "Bonsai-2.5-27B-F16.gguf", "Bonsai-2.5-27B-mmproj-Q8_0.gguf", "Bonsai-2.5-27B-dspark-Q4_1.gguf"]
FILES = [f"Bonsai-2.5-27B-{pack}.gguf" for pack in PACKS] + OTHERS


@pytest.mark.parametrize("pack", PACKS)
def test_pack_names_match_whole(pack):
    assert choose_file("a/b", FILES, pack.lower()) == f"Bonsai-2.5-27B-{pack}.gguf"


def test_unclear_choice_lists_the_models():
    assert choose_file("a/b", [*OTHERS, "Bonsai-8B.gguf"], "") == "Bonsai-8B.gguf"
    for pack in ("", "Q4_1"):
        with pytest.raises(BonsaiError) as caught:
            choose_file("a/b", FILES, pack)
        assert sorted(str(caught.value).split(" from ")[1].split(", ")) == sorted(PACKS)


@pytest.fixture
def hub(tmp_path):
    pytest.importorskip("huggingface_hub")
    requests, model = [], DEMO.read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.command, self.path))
            status, body = 404, b""
            if self.path.startswith("/api/models/prism/demo/tree/"):
                status, body = (
                    200,
                    json.dumps([{"type": "file", "path": f, "size": 1, "oid": "0"} for f in FILES]).encode(),
                )
            elif self.path.startswith("/prism/demo/resolve/"):
                status, body = 200, model
            self.send_response(status)
            headers = {"Content-Length": len(body), "ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": "a" * 40}
            for name, value in (headers | ({"X-Error-Code": "RepoNotFound"} if status == 404 else {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "*", "no_proxy": "*"}
        environment |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        yield environment | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_TOKEN": ""}, requests
        server.shutdown()


def test_downloads_once(hub):
    environment, requests = hub
    arguments = ("-hf", "prism/demo:PQ2_0", "--device", "cpu", "-p", QUESTION)
    assert cli(*arguments, **environment) == (ANSWER + "\n", "")
    assert ("GET", "/prism/demo/resolve/main/Bonsai-2.5-27B-PQ2_0.gguf") in requests
    requests.clear()
    assert cli(*arguments, **environment) == (ANSWER + "\n", "") and not requests
    assert "several models" in cli("info", "-hf", "prism/demo", status=1, **environment)[1]
    assert "cannot find prism/absent" in cli("info", "-hf", "prism/absent", status=1, **environment)[1]
