"""`--dry-run`: prints each prompt as the model would get it, and loads no weights."""

from bonsai_run.cli import output
from bonsai_run.cli.frontend import Description, ItemOutcome, JobFrontend, NoItem
from bonsai_run.cli.parser import with_flags
from bonsai_run.errors import BonsaiError, Json
from bonsai_run.jobs.requests import ItemReader
from bonsai_run.model import Model
from bonsai_run.options.request import Request
from bonsai_run.text.prompt import ANY_LENGTH, encode_prompt
from bonsai_run.text.rules import rules_of


class DryRun:
    def __init__(self, model: Model) -> None:
        self._model = model

    def _describe(self, request: Request) -> Json:
        tokenizer = self._model.tokenizer
        instruction = rules_of(request).instruction
        tokens = encode_prompt(request, tokenizer, ANY_LENGTH, instruction).tokens
        prompt = tokenizer.spell(tokens)
        return {"prompt": prompt, "prompt_tokens": tokens, "context": self._model.context}

    def show(self, request: Request, as_json: bool) -> None:
        description = self._describe(request)
        if as_json:
            output.write_json(description)
        else:
            output.AnswerWriter(is_exact=True).write(description["prompt"])

    def job(
        self,
        frontend: JobFrontend,
        shared: Request,
        source: str,
        parallel: int | None,
        has_output_file: bool,
    ) -> None:
        reader = ItemReader(shared, source, self._model)
        frontend.ready(Description(str(self._model.checkpoint.path), "a dry run"))
        while not isinstance(item := frontend.next_item(True), NoItem):
            error = None
            try:
                result = {} if reader.is_blank(item) else self._describe(reader.read(item).request)
            except BonsaiError as failure:
                error = with_flags(str(failure))
                result = {"error": error}
            frontend.write(ItemOutcome(item.place, result, error))
