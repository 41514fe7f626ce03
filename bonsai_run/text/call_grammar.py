"""Builds the Lark grammar of an answer that must be tool calls, in the template's form."""

import json
from typing import Any

from bonsai_run.errors import BonsaiError, Json
from bonsai_run.text.calls import CLOSE, OPEN
from bonsai_run.text.grammar import as_lark, enforceable, problem_of
from bonsai_run.text.schema import resolved
from bonsai_run.text.tokenizer import Tokenizer
from bonsai_run.text.tools import Toolbox

_END_OF_VALUE = json.dumps("\n</parameter>\n")
_TEXT_WITHOUT_TAGS = r"/(?s:.*)/ & ~/(?s:.*)<\/parameter>(?s:.*)/ & ~/(?s:.*\n)?<parameter=(?s:.*)/"
_MAX_ALTERNATIVES = 256  # A value's references and unions are followed only this far.
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False, "$defs": {}}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _alternatives(schema: Any, root: Json) -> list[Json]:
    """Returns the schemas of which a value must fit one, with references and unions resolved."""
    alternatives: list[Json] = []
    unvisited = [schema]
    for _ in range(_MAX_ALTERNATIVES):
        if not unvisited:
            return alternatives
        part = resolved(unvisited.pop(), root)
        is_untyped = isinstance(part, dict) and "type" not in part
        union = is_untyped and (part.get("anyOf") or part.get("oneOf"))
        if union:
            unvisited += union
        elif part is not False:
            alternatives.append({} if part is True else part)
    return [{}]


def _string_terminal(schema: Json) -> str:
    """Returns the terminal for a string, which tags leave unquoted."""
    lengths = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
    terminal = f"{_TEXT_WITHOUT_TAGS} & /(?s:.{{{lengths}}})/"
    pattern = schema.get("pattern", "")
    if not (pattern.startswith("^") and pattern.endswith("$")):
        return terminal
    escaped = pattern[1:-1].replace("\\/", "/").replace("/", "\\/")
    with_pattern = f"{terminal} & /{escaped}/"
    return terminal if problem_of(f"start: TEXT\nTEXT: {with_pattern}") else with_pattern


def _can_be_enforced(schema: Any, root: Json) -> bool:
    alone = {"allOf": [schema], "$defs": root["$defs"]}
    return bool(_alternatives(schema, root)) and not problem_of(f"start: {as_lark(alone)}")


class _CallRules:
    """Builds the Lark for each tool's call, and collects the named rules that those refer to."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def _define(self, prefix: str, body: str) -> str:
        name = f"{prefix}{len(self.lines)}"
        self.lines.append(f"{name}: {body}")
        return name

    def _value(self, schema: Any, root: Json) -> str:
        """Returns the Lark for a parameter's value and its closing tag."""
        texts: list[str] = []
        non_texts = []
        for alternative in _alternatives(schema, root):
            values = [alternative["const"]] if "const" in alternative else alternative.get("enum")
            types = alternative.get("type", "string")
            if values:
                spelled = (item if isinstance(item, str) else json.dumps(item) for item in values)
                texts += map(_literal, spelled)
            elif "string" in types:
                texts.append(f"({_string_terminal(alternative)})")
                if isinstance(types, list):
                    non_texts += [{"type": name} for name in types if name != "string"]
            else:
                non_texts.append(alternative)
        if not texts:
            rule = self._define("json_", as_lark({"anyOf": non_texts, "$defs": root["$defs"]}))
            return f"{rule} {_END_OF_VALUE}"
        # All must be one terminal, because the lexer would not go back from a text to JSON.
        for alternative in non_texts:
            texts.append('"null"' if alternative.get("type") == "null" else _TEXT_WITHOUT_TAGS)
        union = " | ".join(f"({text})" for text in texts)
        return self._define("TEXT_", f"({union}) {_END_OF_VALUE}")

    def call_in_tags(self, name: str, root: Json) -> str:
        schema = resolved(root, root)
        parts = [_literal(f"\n<function={name}>\n")]
        for key, parameter in schema.get("properties", {}).items():
            if _can_be_enforced(parameter, root):
                opening = _literal(f"<parameter={key}>\n")
                optional = "" if key in schema.get("required", ()) else "?"
                parts.append(f"({opening} {self._value(parameter, root)}){optional}")
        if "properties" not in schema:
            parts.append(f"(/<parameter=[^<>\\n]+>\\n/ {self._value(True, root)})*")
        return " ".join([*parts, _literal("</function>\n")])

    def call_in_json(self, name: str, root: Json) -> str:
        opening = _literal(f'\n{{"name": {_literal(name)}, "arguments": ')
        arguments = self._define("json_", as_lark({"type": "object"} | root))
        return " ".join([opening, arguments, _literal("}\n")])


def from_tools(toolbox: Toolbox, in_tags: bool, tokenizer: Tokenizer) -> str:
    """Returns the grammar of one or more calls of the tools that may be called."""

    def tag(text: str) -> str:
        return f"<[{tokenizer.special[text]}]>" if text in tokenizer.special else _literal(text)

    rules = _CallRules()
    call_rule = rules.call_in_tags if in_tags else rules.call_in_json
    calls = [
        call_rule(name, enforceable(schema) if schema else _NO_PARAMETERS)
        for name, schema in toolbox.schemas.items()
    ]
    lines = [
        # Without forcing, the model spells the markup in the tokens that it has learned.
        '%llguidance {"no_forcing": true}',
        'start: call ("\\n" call)*' if toolbox.allows_several_calls else "start: call",
        f"call: {tag(OPEN)} ({' | '.join(calls)}) {tag(CLOSE)}",
    ]
    lark = "\n".join(lines + rules.lines)
    problem = problem_of(lark)
    if problem:
        raise BonsaiError(f"the tools' parameters cannot be enforced: {problem}")
    return lark
