"""Sequences that begin alike hold one copy of that beginning, and keep the bits of lone runs."""

import numpy as np
import pytest

import bonsai_run
from bonsai_run import Speculation
from bonsai_run.engine import KvTypes
from bonsai_run.errors import NotFiniteError
from bonsai_run.gpu import vram
from bonsai_run.scheduler.prefix_cache import PrefixCache
from bonsai_run.scheduler.scheduler import Scheduler
from bonsai_run.scheduler.task import Consumer
from bonsai_run.speculate.drafters import BlockDrafter
from tests.support.devices import GPUS, devices, engine_for
from tests.support.drafters import DRAFTERS, open_pair
from tests.support.loop import (
    TOKENS,
    Forced,
    bits,
    cold,
    draft,
    lines_of,
    prefill,
    record_calls,
    run,
    task_on,
)
from tests.support.sharing import Document, check_readers, question


@pytest.fixture
def kernels(device, monkeypatch):
    """Gets the names of the kernels in graphs. Even a short prefix is read once for many rows."""
    monkeypatch.setattr("bonsai_run.gpu.engine._MUCH_SHARED_TOKENS", 1)
    names = set()
    record_calls(monkeypatch, device, "capture", lambda all: names.update(x.kernel for x in all))
    return names


@pytest.mark.parametrize(
    ("device", "name", "cache"),
    [("emulator-90", "rotated-tied", "q4_0"), ("emulator", "qwen3-Q1_0", "f16")],
    indirect=["device"],
)
def test_readers_keep_their_bits_emulated(device, name, cache, checkpoint_of, kernels):
    with engine_for(device, checkpoint_of(name), kv=KvTypes.named(cache, cache)) as engine:
        check_readers(engine, edge=128, count=8, steps=3)
    assert "wide.attend_shared" in kernels


@devices(*GPUS)
@pytest.mark.parametrize("name", ["long-qwen3", "long-qwen35", "width-2-27B"])
@pytest.mark.parametrize("cache", ["f16", "q8_0", "q4_0"])
@pytest.mark.parametrize("edge", [128, 2176])
def test_readers_keep_their_bits(device, name, cache, edge, checkpoint_of, kernels):
    with engine_for(device, checkpoint_of(name), kv=KvTypes.named(cache, cache)) as engine:
        check_readers(engine, edge, count=58, steps=20)
    assert "wide.attend_shared" in kernels


@devices("emulator", *GPUS)
def test_a_wide_run_of_drafts_reads_its_keys_once(device, checkpoint_of, kernels):
    """The first run earns a wide one. That crosses a tile's edge, so its rows differ in tiles."""
    with engine_for(device, checkpoint_of("qwen3-Q1_0")) as engine:
        document = Document(engine, TOKENS, [114])
        plain, drafted = (question(document.copy(114), 0, 20) for _ in range(2))
        want = run(engine, plain)
        drafted.drafters.append(Forced(plain.history, [(7, 7), (9, 9)]))
        assert run(engine, drafted) == want and drafted.statistics.accepted_tokens == 16
    assert "wide.attend_shared" in kernels and "wide.attend_splits" not in kernels


@devices("emulator", "gpu")
def test_a_prefix_is_held_once_and_outlives_its_writer(device, checkpoint_of):
    with engine_for(device, checkpoint_of("qwen3-Q1_0")) as engine:
        size = engine.plan.sequence.cache_bytes
        document = Document(engine, TOKENS, [130])
        alone = document.copy(130)
        want = run(engine, question(alone, 1, 2))
        alone.close()
        document.sequence.resize(2000)
        readers = [document.reader(130) for _ in range(4)]
        tail = readers[0].cache.tail.memory.size
        assert tail < size(64) and engine.vram().cache == size(2000) + 4 * tail

        # The writer takes other tokens, and the room that no reader needs is freed.
        document.sequence.clear(20)
        prefill(engine, document.sequence, [5, 6, 7])
        assert engine.vram().cache == size(128) + size(20) + 4 * tail
        readers[1].resize(300)
        readers[2].continue_from(document.snapshots[130], readers[3], 140)
        readers.pop().close()
        assert [run(engine, question(reader, 1, 2)) for reader in readers] == [want] * 3


@devices("emulator", "gpu")
def test_a_beginning_within_a_beginning_is_held_once_too(device, checkpoint_of):
    with engine_for(device, checkpoint_of("qwen3-Q1_0")) as engine:
        system = Document(engine, TOKENS, [128])
        document = system.reader(128, room=140)
        prefill(engine, document, TOKENS[128:258])
        snapshot = document.snapshot()
        readers = [engine.open_sequence(0) for _ in range(2)]
        for reader in readers:
            reader.continue_from(snapshot, document, 270)
        assert [reader.shared_length for reader in readers] == [256, 256]
        assert len({sequence.sharing_key for sequence in (document, *readers)}) == 1

        saved = [[piece.tobytes() for piece in each.save(snapshot)] for each in (document, reader)]
        assert saved[0] == saved[1]
        document.continue_from(system.snapshots[128], document, 140)  # It may not overwrite.
        prefill(engine, document, [5, 6])
        system.sequence.resize(270)
        prefill(engine, system.sequence, TOKENS[128:258])
        assert run(engine, question(reader, 1, 2)) == run(engine, question(system.sequence, 1, 2))


@devices("emulator", "gpu")
def test_prefill_reads_a_readers_state_from_its_snapshot(device, checkpoint_of, monkeypatch):
    """A chunk of three tokens is too short for that. Nine chunks take two step tables."""

    def answers(open_sequence):
        sequences = [open_sequence(32) for _ in lengths]
        tasks = [
            task_on(sequence, TOKENS[i : i + length], 1)
            for i, (sequence, length) in enumerate(zip(sequences, lengths, strict=True))
        ]
        run(engine, *tasks)
        return [bytes(engine.stream.read(each.state.part(0, size), np.uint8)) for each in sequences]

    lengths = [3, *[4] * 7, 17]
    with engine_for(device, checkpoint_of("rotated-tied")) as engine:
        engine.reserve_prefill(2048)
        size = engine.plan.sequence.recurrent_bytes
        document = Document(engine, TOKENS, [32])
        want = answers(document.copy)
        copied = record_calls(monkeypatch, engine.stream, "copy", lambda parts: parts[-1].size)
        assert answers(document.reader) == want
        assert sum(part >= size for part in copied) == 1


@devices("emulator", "gpu")
def test_one_readers_overflow_reaches_no_other(device, checkpoint_of, kernels):
    with engine_for(device, checkpoint_of("qwen3-Q1_0"), mega=False, multi_row=False) as engine:
        document = Document(engine, TOKENS, [130])
        want = run(engine, question(document.copy(130), 0, 2, decodes=True))
        tasks = [question(document.reader(130), 0, 2, decodes=True) for _ in range(2)]
        tail = tasks[0].sequence.cache.tail
        values = engine.plan.sequence.strips[-1]
        engine.stream.fill(tail.part(values, 128, 130), 0x7C007C00)
        with pytest.raises(NotFiniteError):
            Scheduler.for_engine(engine).run(*tasks)
    assert [tasks[1].steering.tokens] == want and "wide.attend_shared" in kernels


@devices("emulator", "gpu")
@pytest.mark.parametrize("name", ["mtp-plain", "dflash-rotated"])
def test_a_drafter_reads_the_prefix_too(name, device, tmp_path):
    target, model = open_pair(DRAFTERS[name], tmp_path)
    with engine_for(device, target, drafter=model) as engine:
        document = Document(engine, TOKENS, [128])
        drafts, texts = [], []
        for sequence in (document.copy(128), document.reader(128)):
            prefill(engine, sequence, [5, 6])
            drafts.append(draft(engine, sequence, 7, 2))
            drafters = [BlockDrafter(engine, sequence, 2)]
            texts += run(engine, task_on(sequence, [7], 3, decodes=True, drafters=drafters))
    assert sequence.shared_length == 128 and drafts[0] == drafts[1] and texts[0] == texts[1]


@devices("emulator", "gpu", "gpu-70-28")
def test_items_that_are_swapped_out_share_again(device, on_device, checkpoint_of, monkeypatch):
    """There is room for one copy of the document, and for the items' tails only as they start."""
    is_emulated = device.name == "emulator"
    count, shared, asked, length = (3, 128, 58, 8) if is_emulated else (20, 2048, 30, 600)
    if is_emulated:
        monkeypatch.setattr("bonsai_run.scheduler.admission._LOOKAHEAD_TOKENS", 2)
        monkeypatch.setattr("bonsai_run.scheduler.admission._MIN_GROWTH_TOKENS", 1)
        monkeypatch.setattr("bonsai_run.scheduler.admission._GROWTH_DIVISOR", 999)
    monkeypatch.setattr("bonsai_run.gpu.engine._PLENTY_BYTES", 1 << 60)
    prompts = [[*TOKENS[:shared], i, *TOKENS[: asked - 1]] for i in range(count)]
    lines = lines_of(prompts, [length] * count)
    path = checkpoint_of("qwen3-Q1_0" if is_emulated else "long-qwen3").path
    with bonsai_run.load(path, device=on_device, speculation=Speculation(["none"])) as model:
        want, engine = [cold(model, line) for line in lines], model.scheduler.engine
        model.scheduler.step(Consumer())
        model.scheduler.prefix_cache.clear()
        engine.release_prefill()  # Otherwise its scratch would give way in place of the items.
        assert engine.rows_step and engine.reserve_batch(count)  # These take their memory now.
        size = engine.plan.sequence.size
        room = size(shared) + count * size(asked + 2 * length // 5) + count * 4 * shared
        limit = engine.stream.held + vram.HEADROOM_BYTES + room
        monkeypatch.setattr(engine.stream, "limit", lambda _: limit)
        monkeypatch.setattr(engine, "reserve_prefill", lambda _: None)
        widths = record_calls(monkeypatch, engine, "decode")
        swap_in, returned = PrefixCache.swap_in, []

        def recording(*arguments):
            cached = swap_in(*arguments)
            returned.append(cached.sequence.shared_length)
            return cached

        monkeypatch.setattr(PrefixCache, "swap_in", recording)
        assert list(map(bits, model.generate_many(lines))) == want
    assert max(widths) == count and shared in returned


@devices("gpu")
@pytest.mark.parametrize("total", [20_000])
def test_mixed_items_leave_no_vram_held(total, device, on_device, checkpoint_of):
    """Documents come and go, some items are cancelled, and a few are compared with cold runs."""
    random = np.random.default_rng(0)

    def line(index):
        document = TOKENS[index // 100 % 7 :][: (130, 300, 700)[index // 300 % 3]]
        prompt = TOKENS[:140] * (index % 2) + document + TOKENS[index % 50 :][: 1 + index % 9]
        return dict(prompt=prompt, max_tokens=1 + index % 6, logprobs=1, ignore_eos=True)

    with bonsai_run.load(checkpoint_of("long-qwen35").path, device=on_device) as model:
        picked = {
            index: cold(model, line(index)) for index in random.integers(0, total, 40).tolist()
        }
        for index, generation in enumerate(model.generate_many(map(line, range(total)))):
            assert index not in picked or bits(generation) == picked[index]
            if index % 97 == 0:
                abandoned = model.generate(**line(index) | dict(max_tokens=99))
                next(iter(abandoned), None)
                abandoned.close()
        model.scheduler.step(Consumer())
        model.scheduler.prefix_cache.clear()
        assert model.scheduler.engine.vram().cache == 0
