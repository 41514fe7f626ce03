"""`-hf` against a mock of the hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from bonsai_run.errors import BonsaiError
from bonsai_run.files.hub import choose_file
from bonsai_run.system import DEMO
from tests.support.command import ANSWER, QUESTION, cli

PACKS = ["Q2_0", "Q2_0_g64", "Q2_g64", "PQ2_0", "PTQ1_0", "PTQ1_0-mtp", "Q1_0"]
OTHERS = [
    "README.md",
    "Bonsai-2.5-27B-F16.gguf",
    "Bonsai-2.5-27B-mmproj-Q8_0.gguf",
    "Bonsai-2.5-27B-dspark-Q4_1.gguf",
]
FILES = [f"Bonsai-2.5-27B-{pack}.gguf" for pack in PACKS] + OTHERS
ERRORS = {403: "GatedRepo", 404: "RepoNotFound"}
LISTED = [*FILES, "gguf/Bonsai-TQ2_0-CRACK.gguf"]


@pytest.mark.parametrize("pack", PACKS)
def test_pack_names_match_whole(pack):
    assert (
        choose_file("a/b", FILES, pack.lower())
        == f"Bonsai-2.5-27B-{pack}{'-mtp' * (pack == 'PTQ1_0')}.gguf"
    )


@pytest.mark.parametrize("twin", ["B-PQ2_0-mtp.gguf", "B-PQ2_0-MTP-Q8_0.gguf"])
def test_a_twin_with_an_mtp_block_comes_first(twin):
    files = ["B-PQ2_0.gguf", twin]
    assert [choose_file("a/b", files, tag) for tag in ("PQ2_0", "", files[0])] == [
        twin,
        twin,
        files[0],
    ]


def test_unclear_choice_lists_the_models():
    assert choose_file("a/b", [*OTHERS, "Bonsai-8B.gguf"], "") == "Bonsai-8B.gguf"
    for pack in ("", "Q4_1"):
        with pytest.raises(BonsaiError) as caught:
            choose_file("a/b", FILES, pack)
        assert sorted(str(caught.value).split(" from ")[1].split(", ")) == sorted(PACKS)


@pytest.mark.parametrize(
    "name", ["B-PQ2_0-CRACK.gguf", "B-PQ2_0-MTP-Q8_0.gguf", "gguf/B.pq2_0.gguf", "PQ2_0/B.gguf"]
)
def test_the_one_name_that_holds_the_whole_tag(name):
    assert (
        choose_file(
            "a/b", [name, "B-Q2_0.gguf", "B-PQ2_0_g64.gguf", "B-dspark-PQ2_0.gguf"], "PQ2_0"
        )
        == name
    )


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
                    json.dumps(
                        [
                            {"type": "file", "path": f, "size": 7_200_000_000, "oid": "0"}
                            for f in LISTED
                        ]
                    ).encode(),
                )
            elif self.path.startswith("/prism/demo/resolve/"):
                status, body = 200, model
            elif self.path.startswith("/api/models/prism/gated/"):
                status = 403
            self.send_response(status)
            headers = {
                "Content-Length": len(body),
                "ETag": hashlib.sha256(body).hexdigest(),
                "X-Repo-Commit": "a" * 40,
            }
            for name, value in (
                headers | ({"X-Error-Code": ERRORS[status]} if status != 200 else {})
            ).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "NO_PROXY": "*",
            "no_proxy": "*",
        }
        environment |= {
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
        }
        yield environment | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_TOKEN": ""}, requests
        server.shutdown()


def test_downloads_once(hub):
    environment, requests = hub
    arguments = ("-hf", "prism/demo:PQ2_0", "--device", "cpu", "-p", QUESTION)
    assert cli(*arguments, **environment) == (ANSWER + "\n", "")
    assert ("GET", "/prism/demo/resolve/main/Bonsai-2.5-27B-PQ2_0.gguf") in requests
    requests.clear()
    assert cli(*arguments, **environment) == (ANSWER + "\n", "") and not requests
    assert cli(*arguments[2:], BONSAI_HF_REPO=arguments[1], **environment)[0] == ANSWER + "\n"
    assert (
        cli(*arguments[2:], "-m", "demo", BONSAI_HF_REPO="prism/absent", **environment)[0]
        == ANSWER + "\n"
    )
    choices = cli("info", "-hf", "prism/demo", status=1, **environment)[1]
    assert "several models" in choices and "PQ2_0 (7.20 GB)" in choices
    assert (
        "cannot find prism/absent" in cli("info", "-hf", "prism/absent", status=1, **environment)[1]
    )
    assert "hf auth login" in cli("info", "-hf", "prism/gated", status=1, **environment)[1]


def test_files_by_name_drafters_and_offline(hub):
    environment, requests = hub
    cli("-hf", "prism/demo:PQ2_0", "-p", "Hi", "--temp", "-1", status=2, **environment)
    cli("-hf", "prism/demo:PQ2_0", "-p", "Hi", "-ctk", "q5", status=2, **environment)
    assert not requests
    for choice in (
        ("-hf", "prism/demo:TQ2_0"),
        ("-hf", "prism/demo", "-hff", OTHERS[1]),
        ("-m", "demo", "-hfd", "prism/demo"),
    ):
        arguments = (*choice, "--device", "cpu", "-p", QUESTION, "--json")
        for is_again, offline in enumerate("001"):
            asked = len(requests)
            result = json.loads(cli(*arguments, **environment | {"HF_HUB_OFFLINE": offline})[0])
            assert result["text"] == ANSWER and ("draft_n" in result["timings"]) == (
                "-hfd" in choice
            )
            assert (len(requests) == asked) == bool(is_again)
    fetched = [
        path.removeprefix("/prism/demo/resolve/main/") for _, path in requests if "resolve" in path
    ]
    assert list(dict.fromkeys(fetched)) == [LISTED[-1], OTHERS[1], OTHERS[3]]
