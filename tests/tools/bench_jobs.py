"""`make bench-jobs`: times whole jobs from outside the process, and what a constraint and logprobs cost."""

import json
import statistics
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import bonsai_run

RUNS = 3
TEXT = {"type": "string", "minLength": 500, "maxLength": 9000}
FIELDS = {
    "name": {"type": "string", "maxLength": 30},
    "quantity": {"type": "integer", "minimum": 0, "maximum": 999},
    "in_stock": {"type": "boolean"},
}
RECORDS = {"type": "array", "minItems": 50, "items": {"type": "object", "properties": FIELDS, "required": list(FIELDS)}}


def text_of(tokenizer, count, seed):
    """Random words that make that many tokens."""
    random = np.random.default_rng(seed)
    words = ("".join(random.choice(list(string.ascii_lowercase), random.integers(2, 8))) for _ in range(count))
    return b"".join(map(tokenizer.piece, tokenizer.encode(" ".join(words))[:count])).decode().strip()


def run(model, *arguments):
    """The seconds that it took, and its answers."""
    command = [sys.executable, "-m", "bonsai_run", "-m", model, "--reasoning", "off", "--json", "-q"]
    start = time.perf_counter()
    done = subprocess.run([*command, *arguments], stdin=subprocess.DEVNULL, capture_output=True)
    assert done.stdout, done.stderr
    return time.perf_counter() - start, [json.loads(line) for line in done.stdout.splitlines()]


def report(name, runs):
    seconds, timings = [run[0] for run in runs], [answer["timings"] for answer in runs[-1][1]]
    counts = {key: sum(own[key] for own in timings) for key in ("prompt_n", "cache_n", "predicted_n")}
    print(
        f"{name}: {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f}); {counts}", flush=True
    )


def report_rate(name, model, *arguments):
    """The start is all of a run that is not decoding."""
    runs = [
        run(model, "-p", "Hello", "--temp", "0.7", "-s", str(seed), "-n", "400", *arguments) for seed in range(RUNS)
    ]
    rate = statistics.median(answers[0]["timings"]["predicted_per_second"] for _, answers in runs)
    start = statistics.median(seconds - answers[0]["timings"]["predicted_ms"] / 1000 for seconds, answers in runs)
    print(f"{name}: {rate:.0f} tok/s, and {start:.2f} s to start", flush=True)


def main(model, folder):
    tokenizer = bonsai_run.load(model).tokenizer
    overhead = len(run(model, "-p", "a", "-n", "0")[1][0]["prompt_tokens"]) - 1  # this also fills the page cache

    def saved(name, text):
        (folder / name).write_text(text)
        return folder / name

    def lines(count, length):
        return saved(
            "lines", "".join(json.dumps({"prompt": text_of(tokenizer, length, i)}) + "\n" for i in range(count))
        )

    batch = lines(32, 112 - overhead)
    report(
        "32 lines, 112 tokens in and 128 out",
        [run(model, "--batch", batch, "-n", "128", "--ignore-eos") for _ in range(RUNS)],
    )
    prompts = (json.loads(line)["prompt"] + "\n" for line in batch.read_text().splitlines())
    as_text = ("--lines", saved("text", "".join(prompts)), "-n", "128", "--ignore-eos")
    report("The same through --lines", [run(model, *as_text) for _ in range(RUNS)])
    shared = (
        "--batch",
        lines(16, 20),
        "-sysf",
        saved("system", text_of(tokenizer, 8000, 99)),
        "-n",
        "8",
        "--ignore-eos",
    )
    report("16 lines that share 8,000 tokens, 8 out", [run(model, *shared) for _ in range(RUNS)])
    cached = (
        "--doc",
        saved("doc", text_of(tokenizer, 32000, 98)),
        "--prompt-cache",
        folder / "cache",
        "-n",
        "8",
        "--ignore-eos",
    )
    report("A first question on 32,000 tokens, 8 out", [run(model, *cached, "-p", text_of(tokenizer, 20, 0))])
    report("A second question", [run(model, *cached, "-p", text_of(tokenizer, 20, 1 + i)) for i in range(RUNS)])
    report_rate("Sampling", model, "--ignore-eos")
    report_rate("With --logprobs 20", model, "--ignore-eos", "--logprobs", "20")
    report_rate("With a schema of one long string", model, "-j", json.dumps(TEXT))
    report_rate("With a schema of short records", model, "-j", json.dumps(RECORDS))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(sys.argv[1], Path(name))
