"""`make oracle-logits`: llama-perplexity writes `data/perplexity.logits`, and reads one of ours."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from bonsai_run.files.checkpoint import open_checkpoint
from bonsai_run.files.writer import write_gguf
from tests.support.models import CASES
from tests.tools.oracle import f32_twin

DATA = Path(__file__).parents[1] / "data" / "perplexity.logits"
CASE, OPTIONS = "qwen35-PQ2_0", ("-f", DATA.with_name("story.txt"), "-c", "32", "--chunks", "8")


def run(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def main(folder):
    packed, twin, ours = (
        CASES[CASE].model.write(folder / "packed.gguf"),
        folder / "twin.gguf",
        folder / "ours.logits",
    )
    write_gguf(twin, *f32_twin(CASES[CASE].model, open_checkpoint(packed)))
    llama = (
        "llama-perplexity",
        "-m",
        twin,
        "-b",
        "32",
        "-fa",
        "off",
        *OPTIONS,
        "--kl-divergence-base",
    )
    print(re.search("Final estimate.*", run(*llama, DATA))[0])
    our_command = (
        sys.executable,
        "-m",
        "bonsai_run",
        "perplexity",
        "-m",
        packed,
        "--device",
        "cpu",
        *OPTIONS,
    )
    print(run(*our_command, "--kl-divergence-base", ours), end="")
    report = run(*llama, ours, "--kl-divergence")
    print(*re.findall(r"Mean +KLD.*|Mean PPL\(base\).*|Same top p:.*", report), sep="\n")
    assert abs(float(re.search(r"Mean +KLD: +(\S+)", report)[1])) < 1e-4


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
