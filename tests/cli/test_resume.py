"""`-o` and `--resume`: no line is lost, none comes twice, and no written answer runs again."""

import json
import os
import random
import signal
import subprocess
import time

import pytest

from tests.support.command import COMMAND, CPU, ENVIRONMENT, as_lines, cli, shell

pytestmark = pytest.mark.usefixtures("keeps")

JOB = ("-p", "Hi", "--choice", "+", "--choice", "#", "--reasoning", "off", "--lines", "in")
PIPED_JOB = (*JOB[:-1], "-")
TO_FILE = ("-o", "out", "--resume")


def answers(path):
    return [
        {key: value for key, value in json.loads(line).items() if key != "timings"}
        for line in path.read_bytes().splitlines()
    ]


@pytest.fixture
def run(tmp_path):
    """Returns the output's lines. Their timings tell whether they ran again."""

    def run(*arguments, job=JOB, **options):
        cli(*CPU, *job, *TO_FILE, *arguments, cwd=tmp_path, **options)
        return (tmp_path / "out").read_bytes().splitlines(keepends=True)

    (tmp_path / "in").write_bytes(b"a\nb\n\nd\n")
    return run


def uninterrupted(folder, *arguments, job=JOB, **options):
    cli(*CPU, *job, *arguments, "-o", "whole", cwd=folder, **options)
    return answers(folder / "whole")


def test_a_job_that_is_killed_ten_times_equals_an_uninterrupted_one(tmp_path, run):
    draw, out, written = random.Random(0), tmp_path / "out", set()
    (tmp_path / "in").write_bytes(
        b"".join(b"\xff\n" if i % 150 == 7 else b"%d\n" % i for i in range(2000))
    )
    out.touch()
    for _ in range(10):
        size = out.stat().st_size + draw.randrange(1, 80_000)
        command = [*COMMAND, *CPU, *JOB, *TO_FILE]
        with subprocess.Popen(
            command, cwd=tmp_path, env=ENVIRONMENT, stdin=subprocess.DEVNULL
        ) as process:
            while out.stat().st_size < size and process.poll() is None:
                time.sleep(0.003)
            process.send_signal(
                number := draw.choice(
                    [signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGTERM]
                )
            )
            assert process.wait(30) in (-number, 128 + number)
        os.truncate(out, out.stat().st_size - draw.choice([0, 1, 2, 40]))
        written |= {
            line
            for line in out.read_bytes().splitlines(keepends=True)
            if b'"digest"' in line and line.endswith(b"\n")
        }
    assert len(written) > 300 and written <= set(run(status=1))
    assert answers(out) == uninterrupted(tmp_path, status=1) and sorted(os.listdir(tmp_path)) == [
        "in",
        "out",
        "whole",
    ]


def test_failed_items_may_be_mended_and_others_appended(tmp_path, run):
    (tmp_path / "in").write_bytes(b"a\n\xff\n\nd\n")
    first = run(status=1)
    (tmp_path / "out").chmod(0o640)
    second = run(job=PIPED_JOB, stdin=(mended := b"\xef\xbb\xbfa\r\nb\r\nc\r\nd\r\ne"))
    assert second[0::3] == first[0::3] and (tmp_path / "out").stat().st_mode & 0o777 == 0o640
    assert answers(tmp_path / "out") == uninterrupted(tmp_path, job=PIPED_JOB, stdin=mended)
    assert run("--top-k", "20", "-c", "999", "-np", "2", job=PIPED_JOB, stdin=mended) == second


def test_a_higher_limit_runs_again_only_what_it_changes(tmp_path, run):
    job = ("--batch", "in", "--reasoning", "off")
    (tmp_path / "in").write_bytes(
        as_lines(
            {"prompt": "Hello", "max_tokens": 2},
            {"prompt": "Hello"},
            {"prompt": "Hello", "stop": "!"},
        )
    )
    first, second = run("-n", "6", job=job), run("-n", "99", job=job)
    assert [old == new for old, new in zip(first, second, strict=True)] == [True, False, True]
    assert answers(tmp_path / "out") == uninterrupted(tmp_path, "-n", "99", job=job)
    assert run("-n", "6", job=job, status=1) == second


@pytest.mark.parametrize(
    "change",
    [
        ("-p", "Ho"),
        ("--choice", "x"),
        ("--temp", "1"),
        ("-ctk", "q8_0"),
        "model",
    ],
    ids=str,
)
def test_another_jobs_file_is_refused_and_left_whole(change, tmp_path, run, checkpoint_of):
    (tmp_path / "out").write_bytes(before := b"".join(run()) + b'{"resu')
    arguments = ("-m", checkpoint_of("qwen3-Q1_0").path) if change == "model" else change
    assert b"".join(run(*arguments, status=1)) == before


@pytest.mark.parametrize(
    "held",
    [b"notes", b'{"id": 1, "text": "a"}', b'{"resume": {"version": 2, "item": 0}}\n', b"[]\n"],
)
def test_a_file_of_another_kind_is_left_whole(held, tmp_path, run):
    (tmp_path / "out").write_bytes(held)
    assert run(status=1) == [held]
    assert "add --resume" in cli(*CPU, *JOB, "-o", "out", cwd=tmp_path, status=2)[1]
    assert "would overwrite" in cli(*CPU, *JOB, "-o", "in", "--resume", cwd=tmp_path, status=2)[1]


def test_a_full_disk_loses_nothing(tmp_path, run):
    assert "cannot write out" in shell("ulimit -f 1; $B", *JOB, *TO_FILE, cwd=tmp_path, status=1)[1]
    kept = (tmp_path / "out").read_bytes()
    assert (
        kept.endswith(b"\n")
        and b"".join(run()).startswith(kept)
        and answers(tmp_path / "out") == uninterrupted(tmp_path)
    )


def test_two_runs_cannot_write_one_file(tmp_path, run):
    command = [*COMMAND, *CPU, *PIPED_JOB, *TO_FILE, "-q"]
    with subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT, stdin=-1, bufsize=0) as first:
        first.stdin.write(b"a\n")
        while first.poll() is None and not any(
            path.stat().st_size for path in tmp_path.glob("out")
        ):
            time.sleep(0.01)
        assert "another run" in cli(*CPU, *JOB, *TO_FILE, cwd=tmp_path, status=1)[1]
    assert len(run()) == 4


def test_a_glob_may_list_the_output_too(tmp_path, run):
    for _ in range(2):
        shell("$B --each * -o out --resume | true", *JOB[:-2], cwd=tmp_path)
    assert [row["id"] for row in answers(tmp_path / "out")] == ["in"]


def test_answers_follow_their_items_and_unwanted_lines_are_moved_aside(tmp_path, run):
    a, b, _, d = run()
    (tmp_path / "out").write_bytes(b"".join([a, b"a note\n", b, d]))
    (tmp_path / "in").write_bytes(b"new\nd\na\na\n")
    timings = [json.loads(line)["timings"] for line in run()]
    assert timings[1:3] == [json.loads(line)["timings"] for line in (d, a)] != timings[1::2]
    assert answers(tmp_path / "out") == uninterrupted(tmp_path)
    assert (tmp_path / "out.old").read_bytes() == b"a note\n" + b


def test_rows_that_are_killed_edited_and_resumed_equal_a_fresh_job(tmp_path, run):
    job = ("-p", "Hi {{ text }}", *JOB[2:-2], "--rows", "in")
    rows, out = [{"text": f"row {i}"} for i in range(1500)], tmp_path / "out"
    (tmp_path / "in").write_bytes(as_lines(*rows))
    out.touch()
    command = [*COMMAND, *CPU, *job, *TO_FILE, "-q"]
    with subprocess.Popen(
        command, cwd=tmp_path, env=ENVIRONMENT, stdin=subprocess.DEVNULL
    ) as first:
        while first.poll() is None and out.read_bytes().count(b"\n") < 10:
            time.sleep(0.01)
        first.kill()
    assert out.read_bytes().count(b"\n") < len(rows)
    (tmp_path / "in").write_bytes(as_lines({"text": "edited"}, *rows[40:1:-1]))
    run(job=job)
    assert answers(out) == uninterrupted(tmp_path, job=job)
    assert b'"row 0"' in (tmp_path / "out.old").read_bytes()


@pytest.mark.parametrize("change", ["sed -i s/x/x/ out", "rm out", ": > out", "echo note >> out"])
def test_a_file_that_changes_during_the_job_is_reported(change, tmp_path, run):
    feed = f"echo a; until [ -s out ]; do sleep 0.02; done; {change}; printf 'b\\n\\nd\\n'"
    _, err = shell(f"({feed}) | $B", *PIPED_JOB, *TO_FILE, cwd=tmp_path, status=1)
    assert "another program changed out" in err
    run()
    assert answers(tmp_path / "out") == uninterrupted(tmp_path)
