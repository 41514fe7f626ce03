"""A short tour of every kernel, for `make sanitize` to watch."""

import pytest

from bonsai_run.sampling import Sampling
from tests.conftest import devices, engine_for


@devices("gpu", "gpu-80-28", "gpu-70-28")
@pytest.mark.parametrize("name", ["qwen3-Q1_0", "qwen35-Q2_0", "rotated-tied"])
def test_tour_to_the_end_of_the_context(name, device, checkpoint_of):
    runs = []
    for mega in (True, False):
        with engine_for(device, checkpoint_of(name), mega) as engine:
            engine.reset(5)
            runs.append(list(engine.run([300, 0, 7], 3, Sampling(temperature=1, repeat_penalty=1.1))))
    assert runs[0] == runs[1] and len(runs[0]) == 3
