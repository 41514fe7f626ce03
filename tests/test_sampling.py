import numpy as np
import pytest

from bonsai_run import file_packs as packs
from bonsai_run.cli_synth import RandomModel
from bonsai_run.engine import Draw
from bonsai_run.errors import UsageError
from bonsai_run.file_checkpoint import open_checkpoint
from bonsai_run.gpu_step import encode_draw, sampler, write_table
from bonsai_run.sampling import Sampling, draw_token
from tests.conftest import devices, engine_for
from tests.models import cut

LOGITS = np.log(np.array([0.05, 0.4, 0.1, 0.3, 0.15], np.float32))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.05, 0.4, 0.1, 0.3, 0.15]),
        ({"top_k": 2}, [0, 0.4, 0, 0.3, 0]),
        ({"top_p": 0.8}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_k": 3, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0]),  # top-p sees what top-k left
        ({"min_p": 0.3}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 0.8, "temperature": 0.5}, [0, 0.16, 0, 0.09, 0.0225]),  # temperature comes last
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
    ],
)
def test_distribution(settings, weights):
    settings = {"temperature": 1, "top_k": 0, "top_p": 1} | settings
    shares = (
        np.bincount([draw_token(LOGITS, [], Sampling(seed=seed, **settings)) for seed in range(3000)], minlength=5)
        / 3000
    )
    assert np.array_equal(shares > 0, np.array(weights) > 0)
    assert np.abs(shares - np.array(weights) / sum(weights)).max() < 0.03


def test_penalties_cover_the_last_64_tokens():
    for sampling in (Sampling(presence_penalty=0.5), Sampling(repeat_penalty=1.5)):
        assert draw_token(LOGITS, [1] + [0] * 63, sampling) == 3
        assert draw_token(LOGITS, [1] + [0] * 64, sampling) == 1


@pytest.mark.parametrize(
    "settings", [{"temperature": float("nan")}, {"top_k": -1}, {"top_p": 2}, {"repeat_penalty": 0}]
)
def test_bad_settings(settings):
    with pytest.raises(UsageError):
        Sampling(**settings)


SETTINGS = [
    {"temperature": 0.8},
    {"temperature": 5, "top_k": 200, "top_p": 0.7, "presence_penalty": 1.5},
    {"temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0.05},
    {"temperature": 1, "top_k": 0, "top_p": 0.5, "repeat_penalty": 1.3},
    {"temperature": 1, "top_k": 3000, "top_p": 0},
    {"repeat_penalty": 2.0},
]


@devices("emulator", "gpu", "gpu-80-28", "gpu-70-28")
@pytest.mark.parametrize("vocabulary", [301, 20011])
def test_device_draws_as_numpy_does(device, vocabulary, tmp_path):
    shape = cut("1.7B", 1, vocabulary, hidden=128, feed_forward=128, heads=1, kv_heads=1)
    random = np.random.default_rng(0)
    with engine_for(device, open_checkpoint(RandomModel(shape, packs.Q1_0).write(tmp_path / "model.gguf"))) as engine:
        sequence, stream, buffers = engine.open(100), engine.stream, engine.buffers
        for seed, settings in enumerate(SETTINGS * 5):
            logits, sampling = 2 * random.standard_normal(vocabulary, np.float32), Sampling(seed=seed << 40, **settings)
            history = random.choice(np.argsort(logits)[-60:], 3 * seed + 1).astype(np.int32)
            stream.write(buffers["logits"], logits)
            sequence.write_tokens(history)
            draws = (encode_draw(Draw(sampling), vocabulary),)
            write_table(stream, buffers["table"], [sequence.row(len(history) - 1)], draws, buffers["wide"].address)
            stream.launch(sampler(buffers, vocabulary, buffers["logits"]))
            assert stream.read(sequence.cache, np.int32, len(history) + 1)[-1] == draw_token(
                logits, history.tolist(), sampling
            )
