"""Ties a result to its item, by an id or by its row. This module imports nothing heavy."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from bonsai_run.cli.frontend import Item
from bonsai_run.cli.output import TypedNumber, with_typed_numbers
from bonsai_run.errors import BonsaiError, Json, UsageError, check_json
from bonsai_run.jobs.items import parse_row
from bonsai_run.options.request import Request

_ID_KEYS = ("id", "custom_id")


def is_openai_line(line: Json) -> bool:
    """Returns whether a batch's line has OpenAI's form. A plain line may have a custom_id too."""
    return "custom_id" in line and ("body" in line or not line.keys() & {"prompt", "messages"})


def parse_leniently(text: str) -> Json:
    """Returns what can be read of a batch's line, so that even a bad line's error has its id."""
    with suppress(ValueError, RecursionError):
        line = json.loads(text, parse_float=TypedNumber, strict=False)
        if isinstance(line, dict):
            return line
    return {}


class Label(NamedTuple):
    place: int
    name: int | str
    fields: Json  # These come from the item, and go into its result.
    content: str  # All of the item that decides its answer.


class Labeller:
    """Labels the items of `--lines` and `--each`, whose ids are their names."""

    record_key = "resume"
    identity = ""  # All that changes the form of the results, beside the request.

    def label(self, item: Item) -> Label:
        return Label(item.place, item.name, {"id": item.name}, item.text)

    def shaped(self, result: Json) -> Json:
        """Returns what is written of a new result."""
        return result

    def labelled(self, result: Json, label: Label) -> Json:
        """Returns a new or stored result as this item's."""
        return label.fields | {key: result[key] for key in result if key != "id"}


class BatchLabeller(Labeller):
    """Labels the lines of `--batch`, whose ids are copied as they were typed."""

    def label(self, item: Item) -> Label:
        line = parse_leniently(item.text)
        fields = {}
        for key in ("custom_id",) if is_openai_line(line) else ("id",):
            with suppress(BonsaiError, KeyError):
                check_json(line[key], key)
                fields[key] = with_typed_numbers(line[key])
        content = item.text
        with suppress(RecursionError):
            if line:
                content = json.dumps({key: line[key] for key in line if key not in _ID_KEYS})
        return Label(item.place, item.name, fields, content)

    def labelled(self, result: Json, label: Label) -> Json:
        if "response" not in result:
            return super().labelled(result, label)
        number = label.place + 1
        response = result["response"]
        if response:
            prefix = "cmpl" if response["body"]["object"] == "text_completion" else "chatcmpl"
            body = response["body"] | {"id": f"{prefix}-{number}"}
            response = response | {"request_id": f"req_{number}", "body": body}
        return result | label.fields | {"id": f"batch_req_{number}", "response": response}


def _answer_of(result: Json) -> Any:
    if "error" in result:
        return None
    return result["message"]["tool_calls"] or result.get("parsed", result["text"])


class RowLabeller(Labeller):
    """Gives each row of `--rows` back, with its answer under `key`."""

    def __init__(self, key: str, shared: Request, with_details: bool, has_file: bool) -> None:
        self.record_key = f"{key}_resume"
        self.identity = json.dumps([key, with_details])
        self._key = key
        self._lists_samples = "n" in shared.given
        suffixes = ["", "_error"]
        suffixes += ["_probabilities"] if shared.choices else []
        suffixes += ["_details"] if with_details else []
        self._suffixes = suffixes
        self._added = {key + suffix for suffix in suffixes} | (
            {self.record_key} if has_file else set()
        )

    def label(self, item: Item) -> Label:
        try:
            row = parse_row(item.text)
        except BonsaiError:  # It fails alone, and its line's number stands in for it.
            return Label(item.place, item.name, {f"{self._key}_line": item.name}, item.text)
        taken = self._added & row.keys()
        if taken:
            raise UsageError(
                f"the row in line {item.name} has the field {min(taken)!r} already; "
                "give the answer another name with --key"
            )
        return Label(item.place, item.name, with_typed_numbers(row), item.text)

    def shaped(self, result: Json) -> Json:
        samples = result.get("samples", [result])
        answers = [_answer_of(sample) for sample in samples]
        probabilities = [sample.get("probabilities") for sample in samples]
        is_list = self._lists_samples and "text" in result
        values = {
            "": answers if is_list else answers[0],
            "_error": result.get("error"),
            "_probabilities": probabilities if is_list else probabilities[0],
            "_details": result,
        }
        return {self._key + suffix: values[suffix] for suffix in self._suffixes}

    def labelled(self, result: Json, label: Label) -> Json:
        return label.fields | {key: result[key] for key in result if key in self._added}
