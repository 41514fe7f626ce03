"""Logits against llama.cpp's on an F32 twin of the same weights: see `oracle.py`."""

import numpy as np
import pytest

from bonsai_run.engine import logits_of
from bonsai_run.reference import Reference
from tests.conftest import GPUS, devices, engine_for
from tests.models import CASES, KEPT_LOGITS, relative_error


def error_against_llama(name, logits, oracle):
    assert np.isfinite(logits).all()
    return relative_error(logits[CASES[name].compared, :KEPT_LOGITS], oracle[name])


def check_parity(name, logits, oracle):
    ratio = error_against_llama(name, logits, oracle) / oracle[f"{name} error"]
    print(f"{name}: {ratio:.2f} times llama.cpp's own error")
    assert ratio < (2 if CASES[name].model.outliers else 1.5)


@pytest.mark.parametrize("name", CASES)
def test_reference(name, checkpoint_of, oracle):
    assert error_against_llama(name, logits_of(Reference(checkpoint_of(name)), CASES[name].tokens), oracle) < 1e-3


@pytest.mark.parametrize("name", ["qwen3-PQ2_0", "rotated-tied"])
def test_reference_gives_the_same_in_batches_and_token_by_token(name, checkpoint_of):
    reference, tokens, rows = Reference(checkpoint_of(name)), CASES[name].tokens, []
    whole = logits_of(reference, tokens)
    reference.reset(len(tokens))
    for part in (tokens[:2], tokens[2:3], tokens[3:]):
        list(reference.run(part, 0, on_logits=rows.append))
    assert relative_error(np.concatenate(rows), whole) < 1e-5


@devices(*GPUS)
@pytest.mark.parametrize("name", CASES)
def test_both_engines(name, device, checkpoint_of, oracle):
    runs = []
    for mega in (True, False):
        with engine_for(device, checkpoint_of(name), mega) as engine:
            runs += [logits_of(engine, CASES[name].tokens) for _ in range(1 + mega)]
    check_parity(name, runs[0], oracle)
    assert np.array_equal(runs[0], runs[1]), "a second run differs"
    assert np.array_equal(runs[0], runs[2]), "the graph differs from the megakernel"


@devices("emulator")
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.small])
def test_emulated_megakernel(name, device, checkpoint_of, oracle):
    with engine_for(device, checkpoint_of(name)) as engine:
        check_parity(name, logits_of(engine, CASES[name].tokens), oracle)
