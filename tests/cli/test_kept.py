"""`--keep-alive`, `ps` and `stop`. The `keeps` fixture runs other tests on a kept model too."""

import json
import os
import random
import shutil
import signal
import socket
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import bonsai_run
from bonsai_run.cli.loading import advising_on_vram, new_model
from bonsai_run.daemon import transport
from bonsai_run.daemon.protocol import MAX_MESSAGE_BYTES
from bonsai_run.errors import OutOfMemoryError
from bonsai_run.gpu.vram import SLACK_BYTES
from bonsai_run.options.settings import Settings
from bonsai_run.system import DEMO, wait_for_exit
from tests.support.command import ANSWER, COMMAND, CPU, ENVIRONMENT, QUESTION, as_json, cli, shell
from tests.support.devices import devices
from tests.support.emulator import EmulatedDevice
from tests.support.loop import SYSTEM
from tests.support.models import CASES

pytestmark = pytest.mark.skipif(
    not Path("/proc/self").exists(), reason="it looks at processes in /proc"
)
KEEP = ("--keep-alive", "1m")
ENDLESS = ("-p", "Hello", "--ignore-eos", "--reasoning", "off", "-n", "-1")


@pytest.fixture(autouse=True)
def folder(tmp_path_factory, monkeypatch):
    parent = tmp_path_factory.mktemp("k")
    monkeypatch.setitem(ENVIRONMENT, "XDG_RUNTIME_DIR", str(parent))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(parent))
    yield parent / f"bonsai-run-{os.getuid()}"
    subprocess.run([*COMMAND, "stop"], env=ENVIRONMENT, capture_output=True)


def kept():
    return list(transport.statuses().values())


def start(*arguments):
    return subprocess.Popen(
        [*COMMAND, *arguments], stdin=subprocess.DEVNULL, stdout=-1, stderr=-1, env=ENVIRONMENT
    )


def eventually(holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    status = Path(f"/proc/{pid}/status")
    return not status.exists() or "State:\tZ" in status.read_text()


def test_without_it_nothing_is_left(folder):
    cli(*CPU, "-p", "Hello")
    cli(*CPU, "-p", "Hello", "--keep-alive", "0", BONSAI_KEEP_ALIVE="5m")
    assert (
        not folder.exists()
        and cli("ps", "--json")[0] == "[]\n"
        and cli("ps") == ("", "no model is kept\n")
    )
    assert (
        "$BONSAI_KEEP_ALIVE must be a time"
        in cli(*CPU, "-p", "Hi", status=2, BONSAI_KEEP_ALIVE="soon")[1]
    )
    assert "--keep-alive must be a time" in cli(*CPU, "-p", "Hi", "--keep-alive", "-1", status=2)[1]


def test_calls_share_a_holder_and_their_beginnings_until_it_is_stopped(folder, tmp_path):
    first, second = (
        as_json(*CPU, *KEEP, "-sys", SYSTEM, "-p", text, cwd=tmp_path) for text in ("Hi", QUESTION)
    )
    assert first["timings"]["cache_n"] == 0 < second["timings"]["cache_n"]
    assert second["tokens"] == as_json(*CPU, "-sys", SYSTEM, "-p", QUESTION)["tokens"]
    (daemon,) = json.loads(cli("ps", "--json")[0])
    assert (daemon["file"], daemon["running"]) == (str(DEMO), 0) and 30 < daemon[
        "seconds_left"
    ] <= 60
    assert str(daemon["pid"]) in cli("ps")[0] and folder.stat().st_mode & 0o777 == 0o700
    process = Path(f"/proc/{daemon['pid']}")
    assert os.readlink(process / "cwd") == "/" and b"Hi" not in (process / "cmdline").read_bytes()
    assert "not kept" in cli("stop", "-m", "other.gguf")[1] and kept()
    cli("stop", "-m", "demo")
    assert has_ended(daemon["pid"]) and not list(folder.iterdir())


def test_a_call_imports_nothing_heavy():
    schema = ("-p", QUESTION, "-j", '{"const": 1}', "--reasoning", "off")
    cli(*CPU, *KEEP, *schema)
    out, imports = cli(*CPU, *KEEP, *schema, PYTHONPROFILEIMPORTTIME="1")
    assert out == "1\n" and "bonsai_run.daemon.client" in imports
    unused = ("numpy", "typer", "cuda", "jinja2", "llguidance", "subcommands", "cli.help", "jobs")
    assert not [name for name in unused if name in imports]


def test_the_holder_keeps_none_of_the_callers_streams_and_paths_are_the_callers(tmp_path):
    (tmp_path / "question").write_text(QUESTION)
    line = 'x=$($B -f question --prompt-cache cache -sys "$(seq 50)" -n 0 2>&1 3>&1); '
    line += "$B -f <(cat question)"
    assert (
        shell(line, *KEEP, cwd=tmp_path)[0] == ANSWER + "\n" and (tmp_path / "cache").stat().st_size
    )
    (tmp_path / "cache").unlink()
    assert (
        shell(line, *KEEP, cwd=tmp_path)[0] == ANSWER + "\n" and (tmp_path / "cache").stat().st_size
    )


def test_it_ends_on_time_and_a_call_at_that_moment_is_answered(folder):
    for seconds in ("0.01", "0.1", "0.15", "0.2", "0.3"):
        assert cli(*CPU, "--keep-alive", seconds, "-p", QUESTION)[0] == ANSWER + "\n"
    cli(*CPU, "--keep-alive", "2s", "-p", "Hi")
    (daemon,) = kept()
    eventually(lambda: has_ended(daemon.pid))
    assert not list(folder.iterdir())


def test_32_cold_calls_start_one_holder(folder):
    calls = [start(*CPU, *KEEP, "-p", "Hello", "-n", "2", "--reasoning", "off") for _ in range(32)]
    assert (
        len({(call.communicate()[0], call.returncode) for call in calls}) == 1
        and calls[0].returncode == 0
    )
    ours = [
        line.split()
        for line in Path("/proc/net/unix").read_text().splitlines()
        if str(folder) in line
    ]
    assert (
        len(kept()) == 1 == sum(flags == "00010000" for _, _, _, flags, *_ in ours)
    )  # listening, even if unlinked


def test_if_the_holder_dies_its_callers_fail_and_the_next_starts_afresh(folder):
    call = start(*CPU, *KEEP, *ENDLESS)
    call.stdout.read(1)
    os.kill(pid := kept()[0].pid, signal.SIGKILL)
    assert b"has ended; run the command again" in call.communicate()[1] and call.returncode == 1
    wait_for_exit(pid)
    assert list(folder.iterdir()) and not kept()
    assert cli(*CPU, *KEEP, "-p", QUESTION)[0] == ANSWER + "\n" and kept()[0].pid != pid


@pytest.mark.parametrize("how", ["interrupted", "killed", "unread", "suspended"])
def test_a_call_in_trouble_ends_or_waits_alone(how):
    troubled, other = (start(*CPU, *KEEP, *ENDLESS) for _ in range(2))
    assert troubled.stdout.read(1) and other.stdout.read(1)
    signals = {"interrupted": signal.SIGINT, "killed": signal.SIGKILL, "suspended": signal.SIGSTOP}
    troubled.stdout.close() if how == "unread" else troubled.send_signal(signals[how])
    assert cli(*CPU, *KEEP, "-p", QUESTION)[0] == ANSWER + "\n" and other.stdout.read(20)
    eventually(lambda: kept()[0].running == 1 + (how == "suspended"))
    assert (
        how == "suspended"
        or troubled.wait() == {"interrupted": 130, "killed": -9, "unread": 0}[how]
    )
    for call in (troubled, other):
        call.kill()
        call.wait()
    eventually(lambda: kept()[0].running == 0)


def test_another_file_install_or_load_option_gets_another_holder(tmp_path):
    def tokens(*options, **environment):
        return as_json(
            "-m", path, "--device", "cpu", "--ids", "1,2", "-n", "5", *options, **environment
        )["tokens"]

    path = shutil.copy(DEMO, tmp_path / "model.gguf")
    old = tokens(*KEEP)
    CASES["qwen3-Q1_0"].model.write(tmp_path / "new.gguf").replace(path)
    assert old != tokens(*KEEP) == tokens() and len(kept()) == 2
    tokens(*KEEP, "-ctk", "q8_0")
    tokens(*KEEP, CUDA_VISIBLE_DEVICES="1")
    package = shutil.copytree(
        Path(bonsai_run.__file__).parent, tmp_path / "bonsai_run", ignore=lambda *_: ["ptx"]
    )
    for _ in range(2):
        (package / "model.py").touch()
        tokens(*KEEP, cwd=tmp_path)
    assert len(kept()) == 6


@pytest.mark.parametrize("fault", ["open to others", "a link", "another's"])
def test_a_directory_that_is_not_private_is_refused(fault, folder, tmp_path):
    folder.symlink_to(tmp_path) if fault == "a link" else folder.mkdir(0o700)
    if fault == "open to others":
        folder.chmod(0o711)
    if fault == "another's":
        os.chown(folder, 1, 1) if os.getuid() == 0 else pytest.skip(
            "only root can give a directory away"
        )
    assert "mode 0700" in cli(*CPU, *KEEP, "-p", "Hi", status=1)[1] and not list(folder.iterdir())


def test_a_message_that_is_too_long_or_no_json_ends_only_its_connection(folder):
    cli(*CPU, *KEEP, "-p", "Hi")
    (path,) = folder.iterdir()
    for data in (
        struct.pack("<II", MAX_MESSAGE_BYTES + 1, 0),
        struct.pack("<II", 3, 0) + b"\x80\x04.",
    ):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(path))
            connection.settimeout(10)
            connection.sendall(data)
            assert connection.recv(1) == b""
    assert cli(*CPU, *KEEP, "-p", QUESTION)[0] == ANSWER + "\n" and len(kept()) == 1


@devices("emulator")
def test_an_idle_daemon_gives_up_its_vram_and_a_busy_one_is_named(device, monkeypatch):
    """The daemon is real, and stands on a card that is emulated here."""

    def answer():
        with new_model("demo", Settings(device="cuda")) as model, advising_on_vram(model):
            return model.generate([1], max_tokens=1).read()

    call, card, statuses = (
        start(*CPU, *KEEP, *ENDLESS),
        EmulatedDevice(device.card),
        transport.statuses,
    )
    call.stdout.read(1)
    pid = kept()[0].pid
    monkeypatch.setattr(
        card, "used_bytes", lambda: 0 if has_ended(pid) else card.vram - SLACK_BYTES
    )
    monkeypatch.setattr(card, "bus_id", lambda: "card")
    monkeypatch.setattr("bonsai_run.loader.open_device", lambda _: card)
    monkeypatch.setattr(
        transport,
        "statuses",
        lambda *wait: {
            key: status._replace(card="card") for key, status in statuses(*wait).items()
        },
    )
    with pytest.raises(OutOfMemoryError, match=r"bonsai-run ps.*bonsai-run stop.*keep_alive"):
        answer()
    call.kill()
    eventually(lambda: kept()[0].running == 0)
    answer()
    assert has_ended(pid)


def test_many_calls_with_random_kills(demo):
    count = int(os.environ.get("BONSAI_FUZZ", 2000 if "--mega" in demo else 96))
    prompts = [
        ("-p", text, "-sys", SYSTEM[: 40 * i])
        for i, text in enumerate(["Hello", QUESTION, "Count to ten"])
    ]
    requests = [
        (*prompt, "-n", "12", "--temp", "2", "-s", str(seed), "--json")
        for prompt in prompts
        for seed in (1, 2)
    ]
    want = [
        as_json(*demo, "--reasoning", "off", "--ignore-eos", *request)["tokens"]
        for request in requests
    ]

    def survives(seed):
        draw = random.Random(seed)
        index = draw.randrange(len(requests))
        call = start(*demo, *KEEP, "--reasoning", "off", "--ignore-eos", *requests[index])
        try:
            call.wait(draw.random() * typical[0] if draw.random() < 0.3 else 120)
        except subprocess.TimeoutExpired:
            call.kill()
        out, err = call.communicate()
        assert call.returncode == -signal.SIGKILL or json.loads(out)["tokens"] == want[index], err
        return call.returncode == 0

    def use_after(seeds):
        began = time.monotonic()
        with ThreadPoolExecutor(16) as pool:
            survivors = sum(pool.map(survives, seeds))
        typical[0] = 16 * (time.monotonic() - began) / len(seeds)
        eventually(lambda: kept()[0].running == 0)
        assert len(seeds) // 2 < survivors < len(seeds)
        process = Path(f"/proc/{kept()[0].pid}")
        time.sleep(0.2)  # for the socket of that question to close
        return (
            process,
            len(os.listdir(process / "fd")),
            int((process / "statm").read_text().split()[1]),
        )

    typical = [1.0]
    (first, files, pages), (last, later_files, later_pages) = map(
        use_after, (range(count // 3), range(count // 3, count))
    )
    assert first == last and later_files <= files and later_pages < 1.2 * pages
