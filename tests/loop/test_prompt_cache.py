"""`--prompt-cache`: whatever happens to the file, the answer is a cold run's."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import bonsai_run
from bonsai_run.scheduler import prompt_cache
from bonsai_run.system import DEMO
from tests.support.command import COMMAND, CPU, ENVIRONMENT, cli
from tests.support.devices import devices
from tests.support.drafters import DRAFTERS
from tests.support.loop import (
    SYSTEM,
    TOKENS,
    bits,
    collecting_warnings,
)
from tests.support.models import CASES

DOCUMENT = "An oak grows slowly, and a pine stays green. " * 12


def ask(cache, question="Why?", path="demo", device="cpu", documents=(DOCUMENT,), **options):
    """The answer's bits, the tokens that were not read, and the warnings."""
    with (
        collecting_warnings() as warnings,
        bonsai_run.load(path, device=device, prompt_cache=cache, **options) as model,
    ):
        result = bits(
            reply := model.generate(question, documents=documents, max_tokens=3, logprobs=2)
        )
    return result, reply.timings["cache_n"], " ".join(warnings)


@pytest.fixture
def cache(tmp_path):
    assert ask(tmp_path / "cache")[1:] == (0, "")
    return tmp_path / "cache"


@devices("cpu", "gpu", "gpu-70-28")
@pytest.mark.parametrize(
    "options", [{}, {"cache_type_k": "q4_0", "speculation": bonsai_run.Speculation(["draft-mtp"])}]
)
def test_a_second_question_reads_only_itself(options, device, on_device, tmp_path):
    ask(cache := tmp_path / "new" / "cache", device=on_device, **options)
    before = cache.stat()
    result, cached, warnings = ask(
        cache, "How is that so, and since when?", device=on_device, **options
    )
    assert result == ask(None, "How is that so, and since when?", device=on_device, **options)[0]
    assert (
        cached > 200
        and not warnings
        and cache.stat().st_ino == before.st_ino
        and before.st_mode & 0o777 == 0o600
    )


@devices("emulator")
def test_the_kernels_resume_from_it(device, on_device, checkpoint_of, tmp_path):
    def run(cache, last):
        return ask(cache, [*TOKENS[:17], last], checkpoint_of("qwen35-Q1_0").path, on_device, ())

    run(tmp_path / "cache", 1)
    assert run(tmp_path / "cache", 2) == (run(None, 2)[0], 16, "")


def test_another_document_replaces_it_unless_it_is_read_only(cache):
    before, other = cache.read_bytes(), {"documents": [DOCUMENT.upper()]}
    assert ask(cache, **other, prompt_cache_read_only=True)[1] == 0 and cache.read_bytes() == before
    assert ask(cache, prompt_cache_read_only=True)[1] > 200
    assert ask(cache, **other)[1] == 0 and ask(cache, **other)[1] > 200


def test_each_turn_reads_only_what_is_new(tmp_path):
    messages, length = [{"role": "system", "content": SYSTEM}], 0
    for _ in range(4):
        messages.append({"role": "user", "content": "What is a bonsai?"})
        options = (
            "--messages",
            "-",
            "--prompt-cache",
            tmp_path / "cache",
            "--reasoning",
            "off",
            "-n",
            "20",
            "--json",
            "-q",
        )
        result = json.loads(cli(*CPU, *options, stdin=json.dumps(messages).encode())[0])
        assert length - 30 < result["timings"]["cache_n"] <= length
        messages, length = [*messages, result["message"]], result["timings"]["prompt_n"]


def test_other_arithmetic_rebuilds_it_from_its_tokens(cache):
    result, cached, warnings = ask(cache, cache_type_v="q8_0")
    assert (result, cached) == ask(None, cache_type_v="q8_0")[:2] and "rebuilt" in warnings
    assert ask(cache, cache_type_v="q8_0")[1] > 200


def test_another_drafter_of_the_same_size_rebuilds_it(tmp_path):
    def warnings_with(seed):
        file = replace(drafter, target=replace(drafter.target, seed=seed)).write(
            tmp_path / f"{seed}.gguf"
        )
        return ask(
            tmp_path / "cache", path=path, speculation=bonsai_run.Speculation(draft_model=file)
        )[2]

    drafter = DRAFTERS["dflash-plain"]
    path = drafter.target.write(tmp_path / "model.gguf")
    assert warnings_with(1) == warnings_with(1) == "" and "rebuilt" in warnings_with(2)


def test_version_1_is_recognised_and_its_tokens_are_read(tmp_path):
    """The released file is a header and an index, whose pieces fit no engine's arithmetic."""
    cache = Path(
        shutil.copy(Path(__file__).parents[1] / "data" / "released" / "prompt-cache-1", tmp_path)
    )
    assert (
        "other cache types, drafter, card or release" in ask(cache, [*range(40)], documents=())[2]
    )
    assert ask(cache, [*range(20), 99], documents=())[1:] == (20, "")


def test_other_weights_neither_use_nor_replace_it(tmp_path):
    first, second = (replace(CASES["qwen35-Q1_0"].model, seed=seed) for seed in (1, 2))
    path, cache = first.write(tmp_path / "model.gguf"), tmp_path / "cache"
    ask(cache, path=path)
    assert (
        ask(cache, path=shutil.copy(path, tmp_path / "copy.gguf"), prompt_cache_read_only=True)[1]
        > 200
    )
    before, status = cache.read_bytes(), path.stat()
    shutil.copyfile(second.write(tmp_path / "copy.gguf"), path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    result, cached, warnings = ask(cache, path=path)
    assert (
        (result, cached) == ask(None, path=path)[:2]
        and "other weights" in warnings
        and cache.read_bytes() == before
    )


@pytest.mark.parametrize(
    "content", [b"notes\n", DEMO.read_bytes()[:999], prompt_cache.MAGIC + b"\2" + bytes(99)]
)
def test_a_file_that_is_not_ours_is_left_alone(content, tmp_path):
    (tmp_path / "file").write_bytes(content)
    assert (
        "neither used nor written" in ask(tmp_path / "file")[2]
        and (tmp_path / "file").read_bytes() == content
    )
    assert "not a plain file" in ask(tmp_path)[2]


def with_index(data, change):
    magic, version, offset, _, _ = prompt_cache._HEADER.unpack_from(data)
    index = json.dumps(change(json.loads(data[offset:]))).encode()
    return (
        prompt_cache._HEADER.pack(magic, version, offset, len(index), zlib.crc32(index))
        + data[prompt_cache._HEADER.size : offset]
        + index
    )


def damaged(data, random):
    at, odd = (
        int(random.integers(17, len(data))),
        [None, -1, "x", [], {}, [[]], 1 << 70, [{"length": 5}], 1.5][random.integers(9)],
    )
    key, inner = (
        random.choice(["tokens", "segments", "stamp"]),
        random.choice(["length", "sizes", "crcs"]),
    )
    return [
        lambda: data[:at],
        lambda: data[: 13 + at % 30],
        lambda: data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :],
        lambda: data + data[:at],
        lambda: with_index(data, lambda index: index | {key: odd}),
        lambda: with_index(
            data,
            lambda index: (
                index | {"segments": [segment | {inner: odd} for segment in index["segments"]]}
            ),
        ),
        lambda: with_index(data, lambda index: odd),
    ][random.integers(7)]()


def test_a_damaged_one_is_rebuilt(cache):
    whole, want = cache.read_bytes(), ask(None)[0]
    for seed in range(int(os.environ.get("BONSAI_FUZZ", 30))):
        cache.write_bytes(damaged(whole, np.random.default_rng(seed)))
        result, _, warnings = ask(cache)
        assert (
            result == want
            and "damaged, so it is rebuilt" in warnings
            and cache.read_bytes() == whole
        ), seed


def command(cache, document):
    return [
        *COMMAND,
        *CPU,
        "-sys",
        document,
        "-p",
        "Hello",
        "-n",
        "2",
        "--reasoning",
        "off",
        "--prompt-cache",
        cache,
    ]


def test_a_full_disk_leaves_the_answer_and_the_old_file(cache):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    before = cache.read_bytes()
    done = subprocess.run(
        command(cache, SYSTEM * 9),
        capture_output=True,
        env=ENVIRONMENT,
        preexec_fn=limit,
        check=True,
    )
    assert done.stdout.strip() and b"is not written" in done.stderr
    assert cache.read_bytes() == before and os.listdir(cache.parent) == ["cache"]


def test_a_kill_while_writing_leaves_the_old_file(cache):
    program = "import os, runpy, bonsai_run.scheduler.prompt_cache as cache; "
    program += "cache.json.dumps = lambda _: os.kill(os.getpid(), 9)"
    before, arguments = cache.read_bytes(), command(cache, SYSTEM * 9)[len(COMMAND) :]
    killed = subprocess.run(
        [
            sys.executable,
            "-c",
            f"{program}; runpy.run_module('bonsai_run', run_name='__main__')",
            *arguments,
        ],
        env=ENVIRONMENT,
    )
    assert (
        killed.returncode == -signal.SIGKILL
        and cache.read_bytes() == before
        and len(os.listdir(cache.parent)) == 2
    )
    subprocess.run(command(cache, SYSTEM * 9), env=ENVIRONMENT, check=True)
    assert cache.read_bytes() != before and os.listdir(cache.parent) == ["cache"]


def test_runs_at_once_leave_one_whole_file(tmp_path):
    commands = [[*command(tmp_path / "cache", f"{i} {SYSTEM * 5}"), "--json"] for i in range(3)]
    processes = [
        subprocess.Popen(line, stdout=-1, stderr=-1, stdin=subprocess.DEVNULL, env=ENVIRONMENT)
        for line in commands
    ]
    assert all(
        b"cache" not in process.communicate()[1] and not process.returncode for process in processes
    )
    again = [json.loads(cli(*line[len(COMMAND) :], "--prompt-cache-ro")[0]) for line in commands]
    assert sorted(result["timings"]["cache_n"] > 200 for result in again) == [False, False, True]
