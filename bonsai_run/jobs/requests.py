"""Turns a job's items into requests."""

from functools import partial
from typing import NamedTuple

from bonsai_run.cli.frontend import Item
from bonsai_run.errors import BonsaiError, check_text
from bonsai_run.jobs import openai
from bonsai_run.jobs.items import is_blank, parse_line, parse_row
from bonsai_run.jobs.labels import is_openai_line
from bonsai_run.model import Model
from bonsai_run.options.batch_line import request_for_line
from bonsai_run.options.request import Request


class ItemRequest(NamedTuple):
    request: Request
    form: openai.Form | None = None  # It is set if the item is one of OpenAI's lines.


class ItemReader:
    """Reads the items of one job. `source` names the option that gave them."""

    def __init__(self, shared: Request, source: str, model: Model) -> None:
        self._shared = shared
        self._source = source
        self._model = model
        if source == "rows":
            from bonsai_run.text.row_template import RowTemplate

            self._template = RowTemplate(str(shared.prompt))

    def is_blank(self, item: Item) -> bool:
        return self._source == "lines" and not item.failure and is_blank(item.text)

    def _read_line(self, text: str) -> ItemRequest:
        line = parse_line(text)
        if is_openai_line(line):
            keys, form = openai.read_line(line)
            return ItemRequest(request_for_line(self._shared, keys, is_strict=True), form)
        if not isinstance(line.get("prompt"), str | None):
            raise BonsaiError('"prompt" must be a string')
        return ItemRequest(request_for_line(self._shared, line))

    def _read_row(self, text: str) -> Request:
        row = parse_row(text)
        if not self._shared.raw:
            return self._shared.with_options({"prompt": self._template.render(row)})
        # A raw prompt's control tokens are parsed, but those in a row's values must stay text.
        prompt = self._template.render(row, partial(self._model.tokenizer.escape, tags=True))
        return self._shared.with_options({"prompt": prompt}).changed(has_escaped_prompt=True)

    def read(self, item: Item) -> ItemRequest:
        if item.failure:
            raise BonsaiError(item.failure)
        if self.is_blank(item):
            raise BonsaiError("the line is blank")
        if self._source == "batch":
            return self._read_line(item.text)
        if self._source == "rows":
            return ItemRequest(self._read_row(item.text))
        parts = [str(self._shared.prompt), check_text(item.text, "the line")]
        return ItemRequest(self._shared.with_options({"prompt": "\n\n".join(filter(None, parts))}))
