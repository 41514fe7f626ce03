"""The backend's side of a job: it turns items into generations, and those into outcomes."""

import json
from contextlib import suppress
from dataclasses import dataclass

from bonsai_run.cli.frontend import Item, ItemOutcome, JobFrontend, NoItem
from bonsai_run.cli.parser import keywords_in, with_flags
from bonsai_run.errors import BonsaiError, Json
from bonsai_run.files.identity import FileIdentity
from bonsai_run.generate import Generation, GenerationQueue
from bonsai_run.jobs import openai
from bonsai_run.jobs.labels import is_openai_line, parse_leniently
from bonsai_run.jobs.requests import ItemReader
from bonsai_run.model import Model
from bonsai_run.options.request import OPTIONS, Request
from bonsai_run.scheduler.scheduler import INTERRUPTED


def job_identity(model: Model, shared: Request, source: str) -> str:
    """Returns text that names all that decides a job's answers, but for its items and `-n`.

    `--resume` files store a hash of it. Options at their defaults are left out, so that a later
    release with more options gives the same text.
    """
    checkpoint, settings = model.checkpoint, model.settings
    request = shared.changed(max_tokens=None).with_model_defaults(checkpoint.metadata)
    seed = request.sampling.seed if "seed" in request.given else -1
    options = request.non_defaults()
    options["sampling"] = request.sampling.non_defaults() | {"seed": seed}
    weights = FileIdentity(checkpoint.container.file).sample()
    caches = [settings.cache_type_k, settings.cache_type_v, checkpoint.mean_key_checksums]
    template = model.tokenizer.chat_template
    adapters = [checkpoint.adapters_digest] if checkpoint.updates else []
    return json.dumps([source, weights, template, caches, sorted(options.items()), *adapters])


@dataclass
class _Unreported:
    """What is needed to report an item. Many may wait, so it does not hold the item's text."""

    place: int
    name: int | str
    is_blank: bool
    users_keywords: set[str]  # A message leaves these as the user spelled them.
    form: openai.Form | None = None


class ItemRunner:
    """Takes a job's items from its frontend, and gives their outcomes back."""

    def __init__(self, model: Model, frontend: JobFrontend, shared: Request, source: str) -> None:
        self._model = model
        self._frontend = frontend
        self._source = source
        self._reader = ItemReader(shared, source, model)
        self._shared_keywords = keywords_in(str(shared))
        self._unreported: dict[Generation, _Unreported] = {}

    def _note(self, item: Item) -> _Unreported:
        keywords = keywords_in(f"{item.name} {item.text}") | self._shared_keywords
        noted = _Unreported(item.place, item.name, self._reader.is_blank(item), keywords)
        if self._source == "batch":
            keys = parse_leniently(item.text)
            if is_openai_line(keys):
                noted.form = openai.Form()  # Even a line that cannot be read fails in this form.
                keys = keys.get("body", {})
            with suppress(TypeError):
                keywords.update(OPTIONS.keys() & keys)
        return noted

    def next_generation(self, wait: bool) -> Generation | None:
        """Serves as the job's `GenerationSource`."""
        item = self._frontend.next_item(wait)
        if isinstance(item, NoItem):
            if item.is_end:
                raise StopIteration
            return None
        noted = self._note(item)

        def read_request() -> Request:
            request, noted.form = self._reader.read(item)
            return request

        generation = self._model.prepare_or_fail(read_request)
        self._unreported[generation] = noted
        return generation

    def _result(self, item: _Unreported, generation: Generation, error: str | None) -> Json:
        if item.is_blank:
            return {"text": ""}
        if item.form:
            result = openai.response(item.form, generation, self._model, error)
        else:
            result = generation.as_json(with_ids=self._source == "batch")
            if error:
                result["error"] = error
        return result | {"line": item.name} if error and self._source == "batch" else result

    def report(self, generation: Generation) -> None:
        """Hands a generation's outcome to the frontend."""
        item = self._unreported[generation]
        error = None if item.is_blank else generation.first_error
        if error:
            error = with_flags(error, except_for=item.users_keywords)
        samples = generation.all_samples
        outcome = ItemOutcome(
            item.place,
            self._result(item, generation, error),
            error,
            has_answer=not any(sample.failure for sample in samples),
            token_count=max(len(sample.tokens) for sample in samples),
            is_cut_by_user=any(sample.is_cut_by_user for sample in samples),
            has_line_limit="max_tokens" in generation.answer.request.line_keys,
            has_met_limit=any(sample.answer.has_met_limit for sample in samples),
        )
        self._frontend.write(outcome)
        del self._unreported[generation]

    def report_finished(self, queue: GenerationQueue) -> None:
        """After an interrupt, reports the finished items, and an error for each gap before them."""
        generations = [item for item in queue.unreported if item in self._unreported]
        for generation in generations:
            for sample in generation.all_samples:
                if not sample.poll():
                    sample.failure = BonsaiError(INTERRUPTED)
        while generations and generations[-1].stop_reason is None:
            generations.pop()
        for generation in generations:
            self.report(generation)
