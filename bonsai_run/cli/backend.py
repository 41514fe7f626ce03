"""The main command's work on a model. It touches none of the caller's streams or files, but tells a front of them in
JSON's values. So it runs alike in the caller's process and in the holder of a kept model."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

from bonsai_run.cli.loading import in_gigabytes
from bonsai_run.cli.output import spell_error
from bonsai_run.errors import BonsaiError, Json, check, check_text
from bonsai_run.jobs import items, openai
from bonsai_run.jobs.items import Item
from bonsai_run.options.batch_line import with_line
from bonsai_run.options.request import make_sampling
from bonsai_run.options.sampling import Sampling

if TYPE_CHECKING:
    from bonsai_run.cli.run import AnswerFront
    from bonsai_run.generate import Batch, Generation
    from bonsai_run.jobs.job import Job
    from bonsai_run.model import Model
    from bonsai_run.text.answer import Answer


def _describe(model: "Model", sampling: Sampling) -> tuple[str, str]:
    """For -v: what comes before the time that loading took, and after it."""
    file = model.checkpoint
    rotation = f"Hadamard rotation in blocks of {file.rotation.block}" if file.rotation.block else "no rotation"
    options = [f"{name.replace('_', '-')} {value}" for name, value in asdict(sampling).items()]
    if not sampling.temperature:
        options = ["greedy", *(own for own in options if "penalty" in own and sampling.penalty_window)]
    where = model.loader.device.name if model.loader.device else "the CPU"
    sizes = f"\nGB of VRAM: {in_gigabytes(vram._asdict())}" if (vram := model.vram) else ""
    return f"{file.path} ({file.pack.name}, {rotation}) on {where}", ", ".join(options) + sizes


class _Lines:
    """A job's items on their way through a batch. `kind` is batch, lines or each."""

    def __init__(self, model: "Model", front: "Job", shared: Json, kind: str) -> None:
        self._model = model
        self._front = front
        self._shared = shared
        self._kind = kind
        self._under_way: dict[Answer, tuple[Item, Json]] = {}  # with a batch line's keys

    def _is_blank(self, item: Item) -> bool:
        return self._kind == "lines" and items.is_blank(item.text)

    def _keywords(self, item: Item, line: Json) -> Json:
        """It fills in `line`."""
        check((not item.failure, item.failure), (not self._is_blank(item), "the line is blank"))
        if self._kind != "batch":
            parts = (self._shared.get("prompt"), check_text(item.text, "the line"))
            return self._shared | {"prompt": "\n\n".join(filter(None, parts))}
        line.update(items.parse_line(item.text))
        if openai.is_request(line):
            return with_line(self._shared, openai.keys_of(line))
        check((isinstance(line.get("prompt"), str | None), '"prompt" must be a string'))
        return with_line(self._shared, line)

    def next_answer(self, wait: bool) -> "Answer | None":
        if (taken := self._front.take(wait)) is None:
            return None
        if not taken:
            raise StopIteration
        answer = self._model.prepare_or_fail(partial(self._keywords, item := Item(*taken), line := Json()))
        self._under_way[answer] = item, line
        return answer

    def _result(self, item: Item, line: Json, generation: "Generation", error: str | None) -> Json:
        if self._is_blank(item):
            return {"id": item.name, "text": ""}
        result = generation.as_json() | ({"error": error} if error else {})
        if self._kind != "batch":
            return {"id": item.name} | {key: own for key, own in result.items() if not key.endswith("tokens")}
        if openai.is_request(line):
            result = openai.response(line, item.place + 1, generation, self._model, error)
        return ({"id": line["id"]} if "id" in line else {}) | result | ({"line": item.name} if error else {})

    def write(self, generation: "Generation") -> None:
        item, line = self._under_way[answer := generation.answer]
        keys = line["body"] if openai.is_request(line) and isinstance(line["body"], dict) else line
        error = None if self._is_blank(item) else generation.error and spell_error(generation.error, keys)
        facts = {
            "error": error,
            "has_failed": bool(answer.failure),
            "tokens": len(answer.tokens),
            "deserves_warning": answer.deserves_warning,
            "has_own_limit": "max_tokens" in answer.request.own_keys,
            "has_met_limit": answer.has_met_limit,
        }
        self._front.write(item.place, self._result(item, line, generation, error), facts)
        del self._under_way[answer]

    def keep_finished(self, batch: "Batch") -> None:
        """Items that are not finished get an error, so that those behind them keep their places."""
        rest = [own for own in batch.unreported if own.answer in self._under_way]
        while rest and rest[-1].stop_reason is None:
            rest.pop()
        for generation in rest:
            generation.answer.fail(BonsaiError("the run was interrupted"))
            self.write(generation)


class Backend:
    """`is_kept` says that other calls may follow."""

    def __init__(self, model: "Model", is_kept: bool = False) -> None:
        self._model = model
        self._is_kept = is_kept

    def answer(self, front: "AnswerFront", keywords: Json, wants_logits: bool, is_watched: bool) -> Json:
        """An answer that has ended badly is shown first, and its error comes back with the rest of its facts."""
        model = self._model
        callbacks: dict[str, Callable[..., None]] = {"on_reasoning": front.thinking}
        if wants_logits:
            callbacks["on_logits"] = lambda rows: front.logits(rows.shape[1], rows.tobytes())
        with closing(model.start(keywords | callbacks, front.progress, self._is_kept, is_command=True)) as generation:
            request = generation.answer.request
            front.begin(request.is_constrained, _describe(model, request.sampling) if is_watched else None)
            try:
                for piece in generation:
                    front.text(piece)
            except BonsaiError:
                if generation.stop_reason is None or not generation.answer.failure:
                    raise
        error = {"error": spell_error(generation.error)} if generation.error else {}
        in_use = model.loader.device.in_use() if model.loader.device and is_watched else None
        facts = {"deserves_warning": generation.answer.deserves_warning, "vram_in_use": in_use}
        return {"result": generation.as_json() | error, **facts}

    def job(self, front: "Job", shared: Json, kind: str, parallel: int | None, has_file: bool) -> None:
        model, lines = self._model, _Lines(self._model, front, shared, kind)
        if has_file:
            from bonsai_run.jobs.resume import describe_job

            front.resume(describe_job(model, shared, kind))
        with closing(model.start_batch(shared, lines.next_answer, parallel, front.progress)) as batch:
            front.begin(_describe(model, make_sampling(shared, model.checkpoint.metadata)))
            batch.on_step = front.on_step
            try:
                for generation in batch:
                    lines.write(generation)
            except KeyboardInterrupt:
                with suppress(BonsaiError, BrokenPipeError):
                    lines.keep_finished(batch)
                raise
