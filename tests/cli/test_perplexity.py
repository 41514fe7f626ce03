"""`perplexity`, and its logits file beside one of llama-perplexity's: see `oracle_logits.py`."""

import os
import re
from contextlib import suppress

import numpy as np
import pytest

from bonsai_run import BonsaiError
from bonsai_run.files import logits
from bonsai_run.files.logits import LogitsFile
from tests.support.command import cli
from tests.tools.oracle_logits import CASE, DATA, OPTIONS

POSITIONS = 8 * 15


@pytest.fixture
def perplexity(checkpoint_of):
    def run(*arguments, **options):
        return cli(
            "perplexity", "-m", checkpoint_of(CASE).path, "--device", "cpu", *arguments, **options
        )

    return run


def figures(report):
    return [
        float(value) for value in re.findall(r"^.*?: (?:PPL = )?([-0-9.]+)", report, re.MULTILINE)
    ]


def rows_of(path):
    file = LogitsFile(path)
    return np.array([file.logprobs(index) for index in range(POSITIONS)])


def test_it_compares_with_llama_cpps_file(perplexity):
    compare = ("--kl-divergence", "--kl-divergence-base", DATA)
    out, warnings = perplexity(*compare)
    ours, base, mean, largest, agreement = figures(out)
    assert (
        ours == pytest.approx(base, rel=1e-3) and abs(mean) <= largest < 1e-4 and agreement == 100
    )
    assert f"of {POSITIONS} positions" in out and not warnings
    out, warnings = perplexity(
        *compare, "-c", "64", "--chunks", "2", "-ctk", "q4_0", "-ctv", "q4_0"
    )
    assert figures(out)[2] > 1e-4 and "of 30 positions" in out and "-c are ignored" in warnings


def test_it_writes_what_llama_cpp_does(perplexity, tmp_path):
    path = tmp_path / "logits"
    assert perplexity(*OPTIONS, "--kl-divergence-base", path) == perplexity(*OPTIONS)
    ours, theirs, header = path.read_bytes(), DATA.read_bytes(), 20 + 4 * 8 * 32
    assert len(ours) == len(theirs) and ours[:header] == theirs[:header]
    assert np.abs(rows_of(path) - rows_of(DATA)).max() < 0.01


def test_line_ends_are_scored_as_they_stand(perplexity, tmp_path):
    perplexity(
        "-f", "-", "-c", "4", "--kl-divergence-base", tmp_path / "base", stdin=b"+\r\n#+\r\n\n\n"
    )
    assert LogitsFile(tmp_path / "base").windows.tolist() == [[*b"+\r\n#"], [*b"+\r\n\n"]]


def test_tokens_out_of_range_share_the_lowest_level(tmp_path):
    with open(tmp_path / "logits", "wb") as output:
        append = logits.start_file(output, np.zeros((2, 4), int), 4)
        append(np.array([-90.0, 0, -15, -17]))
        append(np.log(np.full(4, 0.25)))
    file = LogitsFile(tmp_path / "logits")
    assert np.allclose(
        [file.logprobs(0), file.logprobs(1)], [[-16, 0, -15, -16], [np.log(0.25)] * 4], atol=2e-4
    )


def test_refusals_lose_nothing(perplexity, tmp_path):
    (notes := tmp_path / "notes").write_text("my notes")
    (cut := tmp_path / "cut").write_bytes(DATA.read_bytes()[:-1])
    for arguments, status, cause in (
        ((*OPTIONS, "--kl-divergence-base", notes), 2, "no logits file"),
        (("-f", cut, "--kl-divergence-base", cut), 2, "would overwrite the file of -f"),
        (("-f", notes, "--kl-divergence-base", cut), 1, "fewer than one window"),
        ((*OPTIONS, "--kl-divergence-base", tmp_path / "absent" / "logits"), 1, "cannot write"),
        ((*OPTIONS, "--kl-divergence"), 2, "--kl-divergence-base FILE"),
        (("--kl-divergence", "--kl-divergence-base", notes), 1, "no logits file"),
        (("--kl-divergence", "--kl-divergence-base", cut), 1, "unfinished"),
        (("--kl-divergence", "--kl-divergence-base", tmp_path / "absent"), 1, "write it first"),
    ):
        assert cause in perplexity(*arguments, status=status)[1]
    assert (
        "this model has"
        in cli(
            "perplexity", "-m", "demo", "--kl-divergence", "--kl-divergence-base", DATA, status=1
        )[1]
    )
    assert notes.read_text() == "my notes" and cut.read_bytes() == DATA.read_bytes()[:-1]
    assert len(list(tmp_path.iterdir())) == 2


def test_a_mutated_file_is_refused_or_gives_probabilities(tmp_path):
    original, path, outcomes = DATA.read_bytes(), tmp_path / "logits", set()
    for seed in range(int(os.environ.get("BONSAI_FUZZ", 200))):
        random, data, sums = np.random.default_rng(seed), bytearray(original), None
        at = random.integers((20, 1052, len(data))[seed % 3])
        data[at : at + 4] = random.bytes(4 if seed % 7 else random.integers(9))
        path.write_bytes(data)
        with suppress(BonsaiError):
            sums = np.exp(rows_of(path)).sum(axis=1)
        outcomes.add(sums is None)
        assert sums is None or np.allclose(sums, 1, atol=0.02)
    assert outcomes == {True, False}
