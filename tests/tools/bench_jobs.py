"""`make bench-jobs`: times whole jobs from outside the process.

The arguments are a model, and the names of some of `Jobs`' methods if not all are to run.
"""

import json
import os
import statistics
import string
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

import bonsai_run
from bonsai_run.loader import open_device

RUNS = int(os.environ.get("RUNS", 3))
TEXT = {"type": "string", "minLength": 500, "maxLength": 9000}
FIELDS = {
    "name": {"type": "string", "maxLength": 30},
    "quantity": {"type": "integer", "minimum": 0, "maximum": 999},
    "in_stock": {"type": "boolean"},
}
SHORT_TEXT = {"type": "string", "minLength": 20, "maxLength": 60}
ADDRESS = dict.fromkeys(("name", "street", "city", "region", "country", "remark"), SHORT_TEXT)
SIX_STRINGS = {
    "type": "object",
    "properties": ADDRESS,
    "required": list(ADDRESS),
    "additionalProperties": False,
}
RECORDS = {
    "type": "array",
    "minItems": 50,
    "items": {"type": "object", "properties": FIELDS, "required": list(FIELDS)},
}


def text_of(tokenizer, count, seed):
    """Random words that make that many tokens."""
    random = np.random.default_rng(seed)
    words = (
        "".join(random.choice(list(string.ascii_lowercase), random.integers(2, 8)))
        for _ in range(count)
    )
    return (
        b"".join(map(tokenizer.piece, tokenizer.encode(" ".join(words))[:count])).decode().strip()
    )


COMMAND = [sys.executable, "-m", "bonsai_run"]


def run(model, *arguments):
    """The seconds that it took, and its answers."""
    command = [*COMMAND, "-m", model, "--reasoning", "off", "--json", "-q"]
    if "--spec-type" not in arguments:
        command += ["--spec-type", "none"]  # Random models loop, which would flatter drafts.
    start = time.perf_counter()
    done = subprocess.run([*command, *arguments], stdin=subprocess.DEVNULL, capture_output=True)
    assert done.stdout, done.stderr
    return time.perf_counter() - start, [json.loads(line) for line in done.stdout.splitlines()]


def report(name, runs):
    seconds, timings = [run[0] for run in runs], [answer["timings"] for answer in runs[-1][1]]
    counts = {
        key: sum(timing[key] for timing in timings)
        for key in ("prompt_n", "cache_n", "predicted_n")
    }
    print(
        f"{name}: {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f}); "
        f"{counts}",
        flush=True,
    )


def report_rate(name, model, *arguments):
    """The start is all of a run that is not decoding."""
    runs = [
        run(model, "-p", "Hello", "--temp", "0.7", "-s", str(seed), "-n", "400", *arguments)
        for seed in range(RUNS)
    ]
    rate = statistics.median(answers[0]["timings"]["predicted_per_second"] for _, answers in runs)
    start = statistics.median(
        seconds - answers[0]["timings"]["predicted_ms"] / 1000 for seconds, answers in runs
    )
    print(f"{name}: {rate:.0f} tok/s, and {start:.2f} s to start", flush=True)


class Jobs:
    def __init__(self, model, folder):
        self._model, self._folder = model, folder
        self._tokenizer = bonsai_run.load(model).tokenizer
        self._overhead = (
            len(run(model, "-p", "a", "-n", "0")[1][0]["prompt_tokens"]) - 1
        )  # it fills the page cache too

    def _saved(self, name, text):
        (self._folder / name).write_text(text)
        return self._folder / name

    def _lines(self, count, least, most):
        lengths = np.random.default_rng(0).permutation(
            np.linspace(least, most, count).round().astype(int)
        )
        return self._saved(
            "lines",
            "".join(text_of(self._tokenizer, length, i) + "\n" for i, length in enumerate(lengths)),
        )

    def _time(self, name, *arguments):
        report(name, [run(self._model, *arguments) for _ in range(RUNS)])

    def few(self):
        lines = self._lines(32, 80 - self._overhead, 144 - self._overhead)
        self._time(
            "32 lines, 80 to 144 tokens in and 128 out",
            "--lines",
            lines,
            "-n",
            "128",
            "--ignore-eos",
        )

    def many(self):
        lines = self._lines(256, 60 - self._overhead, 160 - self._overhead)
        self._time(
            "256 lines, 60 to 160 tokens in and 256 out",
            "--lines",
            lines,
            "-n",
            "256",
            "--ignore-eos",
        )

    def ragged(self):
        texts = self._lines(256, 60 - self._overhead, 160 - self._overhead).read_text().splitlines()
        lines = (
            json.dumps({"prompt": text, "max_tokens": 128 + i * 101 % 257})
            for i, text in enumerate(texts)
        )
        self._time(
            "The same with 128 to 384 out",
            "--batch",
            self._saved("batch", "\n".join(lines)),
            "--ignore-eos",
        )

    def labels(self):
        system = self._saved("system", text_of(self._tokenizer, 300, 9999))
        job = ("--lines", self._lines(1000, 45, 105), "-sysf", system)
        name = "1,000 lines to label, 300 tokens shared and 45 to 105 of their own"
        self._time(name, *job, "--choice", "A", "--choice", "B")
        labels = [f"--choice={text_of(self._tokenizer, 6, seed)}" for seed in range(2000, 2005)]
        self._time("The same with five labels of six tokens", *job, *labels)

    def perplexity(self):
        text = self._saved("text", text_of(self._tokenizer, 128 * 512, 97))
        command = [*COMMAND, "perplexity", "-m", self._model, "-f", text, "-c", "512", "--chunks"]

        def seconds(chunks):
            start = time.perf_counter()
            subprocess.run([*command, str(chunks)], capture_output=True, check=True)
            return time.perf_counter() - start

        # The difference between two lengths leaves out the start.
        extra = statistics.median(seconds(127) - seconds(7) for _ in range(RUNS))
        print(f"perplexity -c 512: {120 * 512 / extra:.0f} tokens of text a second", flush=True)

    def scores(self):
        contexts = [text_of(self._tokenizer, 400, seed) for seed in range(500)]
        endings = [" " + text_of(self._tokenizer, 8, seed) for seed in range(1000, 3000)]
        pairs = [(contexts[index // 4], ending) for index, ending in enumerate(endings)]
        with bonsai_run.load(self._model) as model:
            start = time.perf_counter()
            assert not any(score.error for score in model.score(pairs))
            seconds = time.perf_counter() - start
        print(f"500 contexts of 400 tokens, 4 continuations of 8 each: {seconds:.2f} s", flush=True)

    def shared(self):
        system = self._saved("system", text_of(self._tokenizer, 8000, 99))
        options = ("--lines", self._lines(16, 20, 20), "-sysf", system, "-n", "8", "--ignore-eos")
        self._time("16 lines that share 8,000 tokens, 8 out", *options)

    def questions(self):
        document = self._saved("doc", text_of(self._tokenizer, 16000, 96))
        job = ("--lines", self._lines(64, 20, 20), "--doc", document, "-n", "128", "--ignore-eos")
        self._time("64 questions on 16,000 tokens, 128 out", *job)
        with closing(open_device(0)) as device:
            taken = device.free_bytes() - 12 * 10**9
            if taken > 0:
                ballast = device.allocate(taken)
                self._time("The same with 12 GB free", *job)
                device.free(ballast)

    def schemas(self):
        job = ("--lines", self._lines(256, 40, 80), "--temp", "0.7", "-s", "1")
        for name, others in (
            ("under a schema of six strings", ("-j", json.dumps(SIX_STRINGS), "-n", "400")),
            ("with no schema", ("-n", "160", "--ignore-eos")),
        ):
            runs = [run(self._model, *job, *others) for _ in range(RUNS)]
            rate = statistics.median(
                sum(answer["timings"]["predicted_n"] for answer in answers) / seconds
                for seconds, answers in runs
            )
            print(f"256 sampled lines {name}: {rate:.0f} tokens out a second", flush=True)

    def long_prompts(self):
        job = ("--lines", self._lines(24, 3000, 3000), "-n", "8", "--ignore-eos")
        self._time("24 prompts of 3,000 tokens, 8 out", *job)
        self._time("The same with the default drafters", *job, "--spec-type", "auto")

    def cached(self):
        document = self._saved("doc", text_of(self._tokenizer, 32000, 98))
        options = (
            "--doc",
            document,
            "--prompt-cache",
            self._folder / "cache",
            "-n",
            "8",
            "--ignore-eos",
        )
        first, *later = (
            run(self._model, *options, "-p", text_of(self._tokenizer, 20, i))
            for i in range(1 + RUNS)
        )
        report("A first question on 32,000 tokens, 8 out", [first])
        report("A second question", later)

    def cold(self):
        report("One token", [run(self._model, "-p", "Hello", "-n", "1") for _ in range(3 * RUNS)])
        schema = ("-p", "Hello", "-n", "1", "-j", json.dumps(RECORDS))
        report("One token with a schema", [run(self._model, *schema) for _ in range(RUNS)])

    def kept(self):
        """Each of the two loops starts with no model kept."""
        texts = self._lines(256, 10, 30).read_text().splitlines()

        def call(count, text, *others):
            return run(self._model, "--keep-alive", "60", "-n", str(count), "-p", text, *others)

        def loop(name, threads, count, prompts):
            subprocess.run([*COMMAND, "stop", "-q", "-m", self._model], check=True)
            start = time.perf_counter()
            with ThreadPoolExecutor(threads) as pool:
                runs = list(pool.map(lambda text: call(count, text, "--ignore-eos"), prompts))
            print(f"{name}: {time.perf_counter() - start:.2f} s", flush=True)
            return runs

        report("A kept call, 8 out", loop("100 calls in turn, 8 out", 1, 8, texts[:100])[2:])
        report(
            "A kept call with a schema",
            [call(8, text, "-j", json.dumps(RECORDS)) for text in texts[:10]][1:],
        )
        loop("256 calls, 32 at a time, 128 out", 32, 128, texts)
        subprocess.run([*COMMAND, "stop", "-m", self._model], check=True)

    def constraints(self):
        report_rate("Sampling", self._model, "--ignore-eos")
        report_rate("With --logprobs 20", self._model, "--ignore-eos", "--logprobs", "20")
        report_rate("With a schema of one long string", self._model, "-j", json.dumps(TEXT))
        report_rate("With a schema of short records", self._model, "-j", json.dumps(RECORDS))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(sys.argv[1], Path(folder))
        for name in sys.argv[2:] or [name for name in vars(Jobs) if not name.startswith("_")]:
            getattr(jobs, name)()
