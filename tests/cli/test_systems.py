"""What differs between systems. These tests run everywhere, and on Windows through Wine."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bonsai_run import system
from bonsai_run.cli import stdin
from bonsai_run.gpu import build
from tests.support.command import (
    ANSWER,
    COMMAND,
    CPU,
    ENVIRONMENT,
    QUESTION,
    as_json,
    cli,
    posix_only,
    windows_only,
)

KEEP = ("--keep-alive", "1m")
ENDLESS = ("-p", "Hello", "--ignore-eos", "--reasoning", "off", "-n", "-1")


@pytest.fixture(autouse=True)
def daemons(tmp_path_factory, monkeypatch):
    parent = tmp_path_factory.mktemp("k")
    monkeypatch.setitem(ENVIRONMENT, "XDG_RUNTIME_DIR", str(parent))
    yield Path(system.private_folder(parent, "bonsai-run"))
    cli("stop")


def start(*arguments, **options):
    streams = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    return subprocess.Popen([*COMMAND, *CPU, *arguments], env=ENVIRONMENT, **streams | options)


def kept():
    return json.loads(cli("ps", "--json")[0])


def test_the_null_device_is_no_terminal():
    long_enough_for_progress = ("-sys", "Oak. " * 500, "-n", "3", "-rea", "off")
    call = start("-p", "Hello", *long_enough_for_progress, stderr=subprocess.DEVNULL)
    assert call.communicate()[0] and call.returncode == 0


READ_CONSOLE = """
import ctypes, msvcrt, os, subprocess, sys
console = os.open("CONOUT$", os.O_RDWR)
subprocess.run(sys.argv[1:], stdin=subprocess.DEVNULL, stdout=console, stderr=console)
text, count = ctypes.create_unicode_buffer(2000), ctypes.c_ulong()
handle = ctypes.c_void_p(msvcrt.get_osfhandle(console))
ctypes.windll.kernel32.ReadConsoleOutputCharacterW(handle, text, 1999, 0, ctypes.byref(count))
print(ascii(text.value))
"""


@windows_only
def test_a_console_shows_text_that_is_not_ascii():
    def shown(*arguments):
        reader = [sys.executable, "-c", READ_CONSOLE, *COMMAND, *CPU, "-q", *arguments]
        options = dict(env=ENVIRONMENT, creationflags=subprocess.CREATE_NO_WINDOW)
        return subprocess.check_output(reader, stdin=subprocess.DEVNULL, **options).decode()

    assert ascii("盆")[1:-1] in shown("-p", QUESTION)
    assert ascii("José")[1:-1] in shown("-f", "José")


@windows_only
def test_wildcards_are_expanded(tmp_path):
    (tmp_path / "mail [new]").mkdir()
    for name in ("b.txt", "a.txt", "c.md"):
        (tmp_path / "mail [new]" / name).write_text(QUESTION)
    out, _ = cli(*CPU, "-n", "0", "--each", "mail [new]/*.txt", cwd=tmp_path)
    assert [Path(json.loads(line)["id"]).name for line in out.splitlines()] == ["a.txt", "b.txt"]
    assert "cannot read *.no" in cli(*CPU, "--each", "*.no", cwd=tmp_path, status=1)[0]


@pytest.mark.parametrize("keep", [(), KEEP], ids=["plain", "kept"])
def test_paths_that_are_not_ascii(keep, tmp_path):
    folder = tmp_path / "José 盆"
    folder.mkdir()
    model = ("-m", shutil.copy(system.DEMO, folder / "é.gguf"), "--device", "cpu", *keep)
    (folder / "ü.txt").write_text("Why?")
    caches = ("--prompt-cache", folder / "ß", "--lookup-cache", folder / "ñ")
    options = (*model, *caches, "-f", folder / "ü.txt", "-n", "3", "-rea", "off")
    cached = [
        as_json(*options, "-sys", word * 30)["timings"]["cache_n"]
        for word in ("Oak. ", "Oak. ", "Elm. ")
    ]
    assert cached[0] == 0 < cached[1]
    assert sorted(os.listdir(folder)) == sorted(["é.gguf", "ü.txt", "ß", "ñ"])


def test_kernels_compile_under_a_path_that_is_not_ascii(tmp_path, monkeypatch):
    sources = tmp_path / "José"
    (sources / "inner").mkdir(parents=True)
    (sources / "inner" / "tiny.cuh").write_text('#include "abi.cuh"\n')
    (sources / "tiny.cu").write_text('#include "inner/tiny.cuh"\n__global__ void tiny(Row) {}\n')
    monkeypatch.setattr(build, "SOURCES", sources)
    monkeypatch.setattr(build, "DIRECTORY", sources / "ptx")
    binary = build.choose_binary(86)
    build.compile_missing(["tiny"], [binary])
    assert binary.path("tiny").read_bytes().startswith(b"\x7fELF")


def test_two_jobs_cannot_write_one_file(tmp_path):
    job = ("--lines", "-", "-n", "2", "-rea", "off", "-o", tmp_path / "out")
    first = start(*job, stdin=subprocess.PIPE)
    first.stdin.write(b"Hello\n")
    first.stdin.flush()
    while not (tmp_path / "out").exists() or not (tmp_path / "out").read_bytes():
        assert first.poll() is None
        time.sleep(0.05)
    assert "another run is writing" in cli(*CPU, *job, "--resume", stdin=b"Hello\n", status=1)[1]
    first.communicate(b"Hi\n")
    assert first.returncode == 0 and len((tmp_path / "out").read_bytes().splitlines()) == 2


def test_writers_of_a_cache_take_turns(tmp_path):
    script = """
import pathlib, sys
from bonsai_run.system import replacing_privately
path = pathlib.Path(sys.argv[1])
for _ in range(50):
    with replacing_privately(path) as file:
        file.write(path.read_bytes() + b"x")
"""
    (tmp_path / "cache").touch()
    command = [sys.executable, "-c", script, tmp_path / "cache"]
    writers = [subprocess.Popen(command, env=ENVIRONMENT) for _ in range(3)]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert len((tmp_path / "cache").read_bytes()) == 150 and os.listdir(tmp_path) == ["cache"]


def test_piped_text_is_never_ignored():
    reader, writer = os.pipe()
    os.write(writer, b"A report")
    command = [*COMMAND, *CPU, "-p", "Summarise"]
    done = subprocess.run(command, stdin=reader, capture_output=True, env=ENVIRONMENT)
    os.close(reader)
    os.close(writer)
    assert done.returncode == 2 and b"-f -" in done.stderr
    assert cli(*CPU, "-f", "-", stdin=QUESTION.encode())[0] == ANSWER + "\n"


def test_only_linux_asks_proc_about_stdin(monkeypatch):
    """Under Wine, `/proc` describes other processes, whose numbers may equal ours."""
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(stat, "S_ISFIFO", lambda _: True)
    monkeypatch.setattr(stdin, "_parent_of", lambda _: pytest.fail("it read /proc"))
    assert stdin.stdin_kind() is stdin.StdinKind.UNWAITED


PRESS_CTRL_C = """
import ctypes, signal, subprocess, sys
ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
call = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
if "-" in sys.argv:
    call.stdin.write(b"Hello\\n")
    call.stdin.flush()
call.stdout.read(1)
signal.signal(signal.SIGINT, signal.SIG_IGN)
ctypes.windll.kernel32.GenerateConsoleCtrlEvent(0, 0)
call.stdout.read()
print(call.wait())
"""


@windows_only
@pytest.mark.parametrize("keep", [(), KEEP], ids=["plain", "kept"])
@pytest.mark.parametrize("work", [ENDLESS, ("--lines", "-")], ids=["answer", "waiting job"])
def test_ctrl_c_in_a_console(work, keep):
    presser = [sys.executable, "-c", PRESS_CTRL_C, *COMMAND, *CPU, *work, *keep]
    options = dict(env=ENVIRONMENT, creationflags=subprocess.CREATE_NO_WINDOW, timeout=60)
    status = subprocess.check_output(presser, stdin=subprocess.DEVNULL, **options)
    assert int(status) == 128 + signal.SIGINT and len(kept()) == bool(keep)


def test_calls_share_a_kept_model_until_it_is_stopped(daemons):
    calls = [start(*KEEP, "-p", QUESTION) for _ in range(4)]
    assert [call.communicate()[0].decode() for call in calls] == [ANSWER + "\n"] * 4
    killed = start(*KEEP, *ENDLESS)
    killed.stdout.read(1)
    killed.kill()
    (daemon,) = kept()
    assert cli(*CPU, *KEEP, "-p", QUESTION)[0] == ANSWER + "\n"
    assert [(each["pid"], each["running"]) for each in kept()] == [(daemon["pid"], 0)]
    cli("stop")
    assert not kept() and not os.listdir(daemons)


@windows_only
def test_a_pipe_serves_only_callers_that_know_its_key(daemons):
    from bonsai_run.daemon import transport

    cli(*CPU, *KEEP, "-p", "Hi")
    (entry,) = daemons.iterdir()
    forged = daemons.parent / "forged"
    forged.write_text(json.dumps([json.loads(entry.read_text())[0], "00" * 32]))
    assert transport._ask(str(forged), transport.GetStatus()) is None
    assert transport._ask(str(entry), transport.GetStatus()).running == 0


@posix_only
def test_a_runtime_directory_that_is_missing_gives_way_to_the_next(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t")
    variables = dict(XDG_RUNTIME_DIR=str(folder / "absent"), TMPDIR=str(folder))
    assert cli(*CPU, *KEEP, "-p", QUESTION, **variables)[0] == ANSWER + "\n"
    assert len(list(folder.glob("*/*"))) == 1
    cli("stop", **variables)


SHELLS = {
    "bash": 'source "$1"; shift; COMP_WORDS=(bonsai-run "$@"); COMP_CWORD=$#; _bonsai_run; '
    'echo "${COMPREPLY[@]}"',
    "zsh": 'compdef() { :; }; compadd() { shift; echo ${(M)@:#$PREFIX*}; }; source "$1"; shift; '
    'words=(bonsai-run "$@"); CURRENT=$#words; PREFIX=$words[-1]; _bonsai_run',
}


@posix_only
@pytest.mark.parametrize("shell", ["bash", "zsh", "powershell"])
def test_completion(shell, tmp_path):
    program = shutil.which(shell.replace("powershell", "pwsh")) or pytest.skip(f"needs {shell}")
    script = tmp_path / "script.ps1"
    script.write_text(cli(f"--completion-{shell}")[0])

    def offers(*words):
        if shell in SHELLS:
            command = ["-c", SHELLS[shell], shell, script, *words]
        else:
            line = " ".join(["bonsai-run", *words])
            expand = f"(TabExpansion2 '{line}' {len(line)}).CompletionMatches.CompletionText"
            command = ["-NoProfile", "-Command", f". {script}; {expand}"]
        return subprocess.check_output([program, *command], text=True).split()

    assert offers("--keep") == ["--keep-alive"] and offers("perp") == ["perplexity"]
    assert offers("info", "--vr") == ["--vram"]
