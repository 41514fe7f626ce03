"""`-p` under `--rows`: a template over a row's fields. A value stays text."""

import json
from collections.abc import Callable
from typing import Any

from bonsai_run.errors import BonsaiError, Json, UsageError, check_text
from bonsai_run.text.template import render_template, variables_of

_WHOLE_ROW = "row"  # It reaches fields whose names are no identifiers, as in row["Unit price"].


class _JsonList(list[Any]):
    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)


class _JsonObject(dict[str, Any]):
    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)


def _for_template(value: Any, escape: Callable[[str], str]) -> Any:
    """Returns a value whose lists and objects print as JSON, and whose null members are absent."""
    if isinstance(value, dict):
        present = (item for item in value.items() if item[1] is not None)
        return _JsonObject((escape(key), _for_template(member, escape)) for key, member in present)
    if isinstance(value, list):
        return _JsonList(_for_template(member, escape) for member in value)
    return escape(check_text(value, "the row")) if isinstance(value, str) else value


class RowTemplate:
    def __init__(self, source: str) -> None:
        self._source = source
        try:
            names = variables_of(source)
        except BonsaiError as error:
            raise UsageError(self._reworded(error)) from error
        if not names:
            raise UsageError("under --rows, the prompt must name a field, as in {{ text }}")

    @staticmethod
    def _reworded(error: BonsaiError) -> str:
        return str(error).replace("the chat template", "the prompt").partition("; try")[0]

    def render(self, row: Json, escape: Callable[[str], str] = str) -> str:
        fields = _for_template(row, escape)
        try:
            return render_template(self._source, {_WHOLE_ROW: fields} | fields, is_strict=True)
        except BonsaiError as error:
            raise BonsaiError(self._reworded(error)) from error
