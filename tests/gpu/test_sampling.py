import numpy as np
import pytest

from bonsai_run.cpu.sampler import masked, rank, sample_token
from bonsai_run.engine import DecodeRow, SampleParams
from bonsai_run.errors import UsageError
from bonsai_run.files import packs
from bonsai_run.files.checkpoint import open_checkpoint
from bonsai_run.files.synth import RandomModel
from bonsai_run.gpu.pending import PendingPrefill
from bonsai_run.gpu.timer import StepTimer
from bonsai_run.options.sampling import Sampling
from tests.support.devices import devices, engine_for
from tests.support.loop import submit
from tests.support.models import cut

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
        np.bincount(
            [sample_token(LOGITS, [], Sampling(seed=seed, **settings)) for seed in range(3000)],
            minlength=5,
        )
        / 3000
    )
    assert np.array_equal(shares > 0, np.array(weights) > 0)
    assert np.abs(shares - np.array(weights) / sum(weights)).max() < 0.03


def test_penalties_cover_the_last_64_tokens():
    for sampling in (Sampling(presence_penalty=0.5), Sampling(repeat_penalty=1.5)):
        assert sample_token(LOGITS, [1] + [0] * 63, sampling) == 3
        assert sample_token(LOGITS, [1] + [0] * 64, sampling) == 1


def test_frequency_counts_within_the_window():
    assert sample_token(LOGITS, [1, 0], Sampling(frequency_penalty=0.2)) == 1
    assert sample_token(LOGITS, [1, 1, 0], Sampling(frequency_penalty=0.2)) == 3
    assert sample_token(LOGITS, [1, 1, 0], Sampling(frequency_penalty=0.2, repeat_last_n=2)) == 1
    assert (
        sample_token(LOGITS, [1, 1] + [0] * 99, Sampling(frequency_penalty=0.2, repeat_last_n=-1))
        == 3
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": float("nan")},
        {"top_k": -1},
        {"top_p": 2},
        {"repeat_penalty": 0},
        {"top_k": "3"},
        {"seed": 1.5},
    ],
)
def test_bad_settings(settings):
    with pytest.raises(UsageError):
        Sampling(**settings)


def test_numpy_numbers_count_as_plain_ones():
    assert sample_token(LOGITS, [], Sampling(np.float32(9), seed=np.int64(1))) == sample_token(
        LOGITS, [], Sampling(9, seed=1)
    )


SMALL = dict(hidden=128, feed_forward=128, heads=1, kv_heads=1)
SETTINGS = [
    {"temperature": 0.8},
    {"temperature": 5, "top_k": 200, "top_p": 0.7, "presence_penalty": 1.5},
    {"temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0.05},
    {"temperature": 1, "top_k": 0, "top_p": 0.5, "repeat_penalty": 1.3},
    {"temperature": 1, "top_k": 3000, "top_p": 0},
    {"repeat_penalty": 2.0},
    {"frequency_penalty": 0.7, "repeat_last_n": -1},
    {"temperature": 1, "presence_penalty": 9, "repeat_last_n": 5},
]


@devices("emulator-90", "gpu", "gpu-70-28")
def test_steps_draw_from_their_blocks_candidates_as_numpy_does(device, tmp_path):
    """The emulator's few blocks have candidates for a top-k of 2 or 3."""
    sizes = (
        dict(hidden=1024, heads=1, kv_heads=1, feed_forward=1024)
        if device.card.multiprocessors > 9
        else SMALL
    )
    checkpoint = open_checkpoint(
        RandomModel(cut("8B", 1, 4001, **sizes), packs.Q1_0).write(tmp_path / "model.gguf")
    )
    with engine_for(device, checkpoint) as engine:
        sequences = [engine.open_sequence(40) for _ in range(2)]
        for seed, settings in enumerate(
            [{"top_k": 2}, {"top_k": 3, "top_p": 0.6}, {}, {"top_k": 0, "top_p": 0.1}] * 3
        ):
            draw = SampleParams(Sampling(temperature=3, seed=seed, **settings), with_logits=True)
            rows = [DecodeRow(sequence, seed, draw) for sequence in sequences[: 1 + seed % 3 // 2]]
            for row, sampled in zip(rows, submit(engine, rows).collect(), strict=True):
                assert sampled.token == sample_token(
                    sampled.logits, row.sequence.tokens, draw.sampling
                )


@devices("emulator", "gpu", "gpu-80-28", "gpu-70-28")
@pytest.mark.parametrize("vocabulary", [301, 20011])
def test_device_draws_as_numpy_does(device, vocabulary, tmp_path):
    shape = cut("1.7B", 1, vocabulary, **SMALL)
    random = np.random.default_rng(0)
    with engine_for(
        device, open_checkpoint(RandomModel(shape, packs.Q1_0).write(tmp_path / "model.gguf"))
    ) as engine:
        sequence, stream, buffers = engine.open_sequence(100), engine.stream, engine.buffers
        for seed, settings in enumerate(SETTINGS * 4):
            logits, sampling = (
                2 * random.standard_normal(vocabulary, np.float32),
                Sampling(seed=seed << 40, **settings),
            )
            history = random.choice(np.argsort(logits)[-60:], 3 * seed + 1).astype(np.int32)
            stream.write(buffers["activations"], logits)
            sequence.write_tokens(history)
            sequence.tokens = history.tolist()
            allowed = random.random(-(-vocabulary // 32) * 32) < (1, 0.5, 0.002)[seed % 3]
            allowed[history[0]], count = True, (None, 0, 3, 20, 20)[seed % 5]
            mask = np.packbits(allowed, bitorder="little").view(np.uint32)
            params = SampleParams(sampling, logprobs=count, is_masked=seed % 3 > 0)
            pending = PendingPrefill(
                stream,
                engine.plan,
                buffers,
                engine.mailboxes,
                StepTimer(stream, engine.times),
                [],
                buffers["activations"],
                [sequence],
                [params],
                score_board=None,
            )
            pending.sample([mask if seed % 3 else None])
            (sampled,) = pending.collect()
            sequence.clear()
            assert sampled.token == sample_token(masked(logits, mask), history.tolist(), sampling)
            want = () if count is None else rank(masked(logits, mask), sampled.token, count)
            assert np.allclose(sampled.logprobs, want, rtol=0, atol=1e-4) and len(
                sampled.logprobs
            ) == len(want)
