"""The backend's side of a job: it turns items into generations, and those into outcomes."""

import json
from dataclasses import replace
from functools import partial

from bonsai_run.cli.frontend import ItemOutcome, JobFrontend, NoItem
from bonsai_run.cli.parser import with_flags
from bonsai_run.errors import BonsaiError, Json, check_text
from bonsai_run.files.identity import FileIdentity
from bonsai_run.generate import Generation, GenerationQueue
from bonsai_run.jobs import openai
from bonsai_run.jobs.items import Item, is_blank, parse_line
from bonsai_run.model import Model
from bonsai_run.options.batch_line import request_for_line
from bonsai_run.options.request import Request
from bonsai_run.scheduler.scheduler import INTERRUPTED


def job_identity(model: Model, shared: Request, source: str) -> str:
    """Returns text that names all that decides a job's answers, but for its items and `-n`.

    `--resume` files store a hash of it. Options at their defaults are left out, so that a later
    release with more options gives the same text.
    """
    checkpoint, settings = model.checkpoint, model.settings
    request = replace(shared, max_tokens=None).with_model_defaults(checkpoint.metadata)
    seed = request.sampling.seed if "seed" in request.given else -1
    options = request.non_defaults()
    options["sampling"] = request.sampling.non_defaults() | {"seed": seed}
    weights = FileIdentity(checkpoint.container.file).sample()
    caches = [settings.cache_type_k, settings.cache_type_v, checkpoint.mean_key_checksums]
    template = model.tokenizer.chat_template
    return json.dumps([source, weights, template, caches, sorted(options.items())])


class ItemRunner:
    """Takes a job's items from its frontend, and gives their outcomes back."""

    def __init__(self, model: Model, frontend: JobFrontend, shared: Request, source: str) -> None:
        self._model = model
        self._frontend = frontend
        self._shared = shared
        self._source = source
        # Each unreported generation's item, with the keys of its line if it is a batch's.
        self._unreported: dict[Generation, tuple[Item, Json]] = {}

    def _is_blank(self, item: Item) -> bool:
        return self._source == "lines" and is_blank(item.text)

    def _request_for(self, item: Item, line: Json) -> Request:
        """Returns an item's request. A batch line's keys go into `line`, even if this raises."""
        if item.failure:
            raise BonsaiError(item.failure)
        if self._is_blank(item):
            raise BonsaiError("the line is blank")
        if self._source != "batch":
            parts = [str(self._shared.prompt), check_text(item.text, "the line")]
            return self._shared.with_options({"prompt": "\n\n".join(filter(None, parts))})
        line.update(parse_line(item.text))
        if openai.is_request(line):
            return request_for_line(self._shared, openai.keys_of(line))
        if not isinstance(line.get("prompt"), str | None):
            raise BonsaiError('"prompt" must be a string')
        return request_for_line(self._shared, line)

    def next_generation(self, wait: bool) -> Generation | None:
        """Serves as the job's `GenerationSource`."""
        item = self._frontend.next_item(wait)
        if isinstance(item, NoItem):
            if item.is_end:
                raise StopIteration
            return None
        line: Json = {}
        generation = self._model.prepare_or_fail(partial(self._request_for, item, line))
        self._unreported[generation] = item, line
        return generation

    def _result(self, item: Item, line: Json, generation: Generation, error: str | None) -> Json:
        if self._is_blank(item):
            return {"id": item.name, "text": ""}
        result = generation.as_json()
        if error:
            result["error"] = error
        if self._source != "batch":
            result.pop("prompt_tokens", None)
            result.pop("tokens", None)
            return {"id": item.name} | result
        if openai.is_request(line):
            result = openai.response(line, item.place + 1, generation, self._model, error)
        if "id" in line:
            result = {"id": line["id"]} | result
        return result | {"line": item.name} if error else result

    def report(self, generation: Generation) -> None:
        """Hands a generation's outcome to the frontend."""
        item, line = self._unreported[generation]
        error = None
        if generation.error and not self._is_blank(item):
            has_body = openai.is_request(line) and isinstance(line["body"], dict)
            error = with_flags(generation.error, except_for=line["body"] if has_body else line)
        outcome = ItemOutcome(
            item.place,
            self._result(item, line, generation, error),
            error,
            has_answer=not generation.failure,
            token_count=len(generation.tokens),
            is_cut_by_user=generation.is_cut_by_user,
            has_line_limit="max_tokens" in generation.answer.request.line_keys,
            has_met_limit=generation.answer.has_met_limit,
        )
        self._frontend.write(outcome)
        del self._unreported[generation]

    def report_finished(self, queue: GenerationQueue) -> None:
        """After an interrupt, reports the finished items, and an error for each gap before them."""
        generations = [item for item in queue.unreported if item in self._unreported]
        for generation in generations:
            if not generation.poll():
                generation.failure = BonsaiError(INTERRUPTED)
        while generations and generations[-1].stop_reason is None:
            generations.pop()
        for generation in generations:
            self.report(generation)
