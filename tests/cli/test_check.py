"""`check` passes on sound kernels, and names the part that a seeded fault is in."""

import numpy as np
import pytest

import bonsai_run
from bonsai_run.cli import check as cli_quality
from bonsai_run.gpu import engine as gpu_engine
from bonsai_run.gpu.abi import Kind
from tests.cli.test_cli import ANSWER, QUESTION
from tests.conftest import devices


@devices("emulator", "gpu")
def test_it_passes_and_leaves_the_model_as_it_was(device, on_device):
    with bonsai_run.load("demo", device=on_device) as demo:
        checkpoint, reply = demo.checkpoint, demo.generate(QUESTION, reasoning=False)
        next(reply)
        assert cli_quality.check(demo).passed
        assert demo.checkpoint is checkpoint and reply.read() == ANSWER


# Each op's label, the buffer that is spoiled for it, and the part to blame.
FAULTS = [
    ("embed", "weights", "the embedding"),
    ("delta input", "weights", "layer 0's delta net"),
    ("delta input", "constants", "layer 0's delta net"),
    ("delta rule", "constants", "layer 0's delta net"),
    ("delta output", "weights", "layer 0's delta net"),
    ("gate and up", "weights", "layer 0's feed-forward"),
    ("down", "weights", "layer 0's feed-forward"),
    ("attention input", "weights", "layer 1's attention"),
    ("attend", "constants", "layer 1's attention"),
    ("merge", "gain", "layer 1's attention"),
    ("attention output", "weights", "layer 1's attention"),
    ("head", "weights", "the head"),
]


@devices("emulator", "gpu")
@pytest.mark.parametrize(("label", "buffer", "part"), FAULTS)
def test_seeded_fault(label, buffer, part, device, on_device, checkpoint_of, monkeypatch):
    def upload_with_fault(stream, plan, *rest):
        buffers, op = upload(stream, plan, *rest), next(op for op in plan.ops if op.label == label)
        target = buffers[op.matrix.name if buffer == "weights" else getattr(op, buffer)]
        if buffer == "weights":  # one chunk in four is lost
            values = stream.read(target, np.uint8).reshape(-1, op.matrix.layout.chunk_bytes)
            values[np.random.default_rng(0).random(len(values)) < 0.25] = 0
        else:
            values = stream.read(target, np.float32)
            values[:: 1 if op.kind == Kind.PROJECT else 3] *= -1
        stream.write(target, values)
        return buffers

    upload = gpu_engine.upload_model
    monkeypatch.setattr(gpu_engine, "upload_model", upload_with_fault)
    monkeypatch.setattr(cli_quality, "CHECK_TOKENS", 9)
    with bonsai_run.load(checkpoint_of("rotated-untied").path, device=on_device) as model:
        report = cli_quality.check(model)
    assert not report.passed and not report.worst.passed and report.worst.part == part


@devices("emulator", "gpu")
def test_wrong_picks_fail(device, on_device, checkpoint_of, monkeypatch):
    """Their logits are right."""
    monkeypatch.setattr(cli_quality, "CHECK_TOKENS", 9)
    with bonsai_run.load(checkpoint_of("rotated-untied").path, device=on_device) as model:
        assert cli_quality.check(model).passed
        encode = gpu_engine.encode_draw
        monkeypatch.setattr(
            gpu_engine, "encode_draw", lambda draw, size: encode(type(draw)(bonsai_run.Sampling(99)), size)
        )
        assert cli_quality.check(model).worst.part == "the pick"


def test_wrong_logits_fail():
    logits = 2 * np.random.default_rng(0).standard_normal((40, 500), np.float32)
    assert cli_quality.compare(logits + 3, logits).passed
    assert not cli_quality.compare(logits + 0.2 * logits[::-1], logits).passed
    assert not cli_quality.compare(logits * np.nan, logits).passed
