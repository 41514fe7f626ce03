"""`check` passes on sound kernels, and names the part that a seeded fault is in."""

import numpy as np
import pytest

import bonsai_run
from bonsai_run.cli import check
from bonsai_run.gpu import encode, engine
from bonsai_run.gpu.abi import OpKind
from tests.support.command import ANSWER, QUESTION
from tests.support.devices import GPUS, devices


@devices("emulator", "gpu")
def test_it_passes_and_leaves_the_model_as_it_was(device, on_device):
    with bonsai_run.load("demo", device=on_device) as demo:
        checkpoint, reply = demo.checkpoint, demo.generate(QUESTION, reasoning=False)
        next(reply)
        assert check.check(demo).passed
        assert demo.checkpoint is checkpoint and reply.read() == ANSWER


# Each op's label, the buffer that is spoiled for it, and the part to blame.
FAULTS = [
    ("embed", "weights", "the embedding"),
    ("delta input", "weights", "layer 0's delta net"),
    ("delta input", "gates", "layer 0's delta net"),
    ("delta rule", "constants", "layer 0's delta net"),
    ("delta output", "weights", "layer 0's delta net"),
    ("gate and up", "weights", "layer 0's feed-forward"),
    ("down", "weights", "layer 0's feed-forward"),
    ("attention input", "weights", "layer 1's attention"),
    ("attend", "norms", "layer 1's attention"),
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
            values[:: 1 if op.kind == OpKind.PROJECT else 3] *= -1
        stream.write(target, values)
        return buffers

    upload = engine.upload_weights
    monkeypatch.setattr(engine, "upload_weights", upload_with_fault)
    monkeypatch.setattr(check, "CHECK_TOKENS", 9)
    with bonsai_run.load(checkpoint_of("rotated-untied").path, device=on_device) as model:
        report = check.check(model)
    assert not report.passed and not report.worst.passed and report.worst.part == part


@devices("emulator", "gpu")
def test_a_wrong_sampler_fails(device, on_device, checkpoint_of, monkeypatch):
    """Their logits are right."""
    monkeypatch.setattr(check, "CHECK_TOKENS", 9)
    with bonsai_run.load(checkpoint_of("rotated-untied").path, device=on_device) as model:
        assert check.check(model).passed
        right = encode.row_params
        monkeypatch.setattr(
            encode,
            "row_params",
            lambda params, size: right(type(params)(bonsai_run.Sampling(99)), size),
        )
        assert check.check(model).worst.part == "the sampler"


@devices("emulator", "gpu")
@pytest.mark.parametrize(
    ("label", "buffer"),
    [
        ("down", "weights"),
        ("delta output", "weights"),
        ("attention output", "weights"),
        ("head", "weights"),
        ("gate and up", "gain"),
        ("delta rule", "gain"),
        ("merge", "gain"),
        ("embed", "signs"),
    ],
)
def test_a_small_fault_fails(label, buffer, device, on_device, checkpoint_of, monkeypatch):
    """Each is an error of about 8% in one part."""

    def upload_with_fault(stream, plan, *rest):
        buffers, op = upload(stream, plan, *rest), next(op for op in plan.ops if op.label == label)
        target = buffers[op.matrix.name if buffer == "weights" else getattr(op, buffer)]
        if buffer == "weights":  # The chunks end in their scales.
            layout = op.matrix.layout
            values = stream.read(target, np.float16).reshape(-1, layout.chunk_bytes // 2)
            values[:, layout.code_bytes // 2 :] *= 1.08
        else:
            values = stream.read(target, np.float32) * np.float32(1.08)
        stream.write(target, values)
        return buffers

    upload = engine.upload_weights
    monkeypatch.setattr(engine, "upload_weights", upload_with_fault)
    monkeypatch.setattr(check, "CHECK_TOKENS", 9)
    with bonsai_run.load(checkpoint_of("rotated-untied").path, device=on_device) as model:
        assert not check.check(model).worst.passed


@devices(*GPUS)
@pytest.mark.parametrize("name", ["rotated-deep", "outliers-27B", "mixed-inputs"])
def test_right_models_pass_however_they_amplify_rounding(name, device, on_device, checkpoint_of):
    with bonsai_run.load(checkpoint_of(name).path, device=on_device) as model:
        report = check.check(model)
    assert report.passed, report


def test_wrong_logits_fail():
    logits = 2 * np.random.default_rng(0).standard_normal((40, 500), np.float32)

    def passes(got):
        return check.Report(check.compare(got, logits), 0.02, check.PartError("", "", 0, 1)).passed

    assert passes(logits + 3) and not passes(logits + 0.2 * logits[::-1])
    assert not passes(logits * np.nan)
