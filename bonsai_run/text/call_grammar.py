"""The grammar of an answer that must be tool calls, in the form that the template teaches."""

import json
from typing import Any

from bonsai_run.errors import BonsaiError, Json
from bonsai_run.text.calls import CLOSE, OPEN
from bonsai_run.text.grammar import as_lark, enforced, problem_of
from bonsai_run.text.schema import resolved
from bonsai_run.text.tokenizer import Tokenizer
from bonsai_run.text.tools import Toolbox

_END = json.dumps("\n</parameter>\n")
_FREE = r"/(?s:.*)/ & ~/(?s:.*)<\/parameter>(?s:.*)/ & ~/(?s:.*\n)?<parameter=(?s:.*)/"
_MOST_OPTIONS = 256  # that a value's references and unions are followed to


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _options(part: Any, root: Json) -> list[Json]:
    """The parts of which a value fits one."""
    options, left = list[Json](), [part]
    for _ in range(_MOST_OPTIONS):
        if not left:
            return options
        own = resolved(left.pop(), root)
        if isinstance(own, dict) and (union := own.get("anyOf") or own.get("oneOf")) and "type" not in own:
            left += union
        elif own is not False:
            options.append({} if own is True else own)
    return [{}]


def _text(part: Json) -> str:
    """A terminal for a string, which tags leave unquoted."""
    text = f"{_FREE} & /(?s:.{{{part.get('minLength', 0)},{part.get('maxLength', '')}}})/"
    if (pattern := part.get("pattern", "")).startswith("^") and pattern.endswith("$"):
        narrower = text + " & /" + pattern[1:-1].replace("\\/", "/").replace("/", "\\/") + "/"
        return text if problem_of(f"start: TEXT\nTEXT: {narrower}") else narrower
    return text


class _Grammar:
    def __init__(self) -> None:
        self.lines: list[str] = []

    def _named(self, prefix: str, body: str) -> str:
        self.lines.append(f"{prefix}{len(self.lines)}: {body}")
        return f"{prefix}{len(self.lines) - 1}"

    def _value(self, part: Any, root: Json) -> str:
        texts, others = [], []
        for own in _options(part, root):
            if values := [own["const"]] if "const" in own else own.get("enum"):
                texts += [_literal(value if isinstance(value, str) else json.dumps(value)) for value in values]
            elif "string" in own.get("type", "string"):
                texts.append(f"({_text(own)})")
                others += [{"type": kind} for kind in own["type"]] if isinstance(own.get("type"), list) else []
            else:
                others.append(own)
        if not texts:
            return f"{self._named('json_', as_lark({'anyOf': others, '$defs': root['$defs']}))} {_END}"
        # One terminal, because the lexer would not go back from a text to JSON.
        texts += ['"null"' if own.get("type") == "null" else _FREE for own in others if own.get("type") != "string"]
        return self._named("TEXT_", f"({' | '.join(f'({text})' for text in texts)}) {_END}")

    def in_tags(self, name: str, root: Json) -> str:
        schema, parameters = resolved(root, root), []
        for key, part in schema.get("properties", {}).items():
            if (
                _options(part, root)
                and problem_of(f"start: {as_lark({'allOf': [part], '$defs': root['$defs']})}") == ""
            ):
                optional = "" if key in schema.get("required", ()) else "?"
                parameters.append(f"({_literal(f'<parameter={key}>' + chr(10))} {self._value(part, root)}){optional}")
        if "properties" not in schema:
            parameters.append(f"(/<parameter=[^<>\\n]+>\\n/ {self._value(True, root)})*")
        return " ".join([_literal(f"\n<function={name}>\n"), *parameters, _literal("</function>\n")])

    def in_json(self, name: str, root: Json) -> str:
        start = _literal(f'\n{{"name": {_literal(name)}, "arguments": ')
        return " ".join([start, self._named("json_", as_lark({"type": "object"} | root)), _literal("}\n")])


def from_tools(toolbox: Toolbox, in_tags: bool, tokenizer: Tokenizer) -> str:
    grammar, nothing = _Grammar(), {"properties": {}, "additionalProperties": False, "$defs": {}}
    form = grammar.in_tags if in_tags else grammar.in_json
    calls = [form(name, enforced(schema) if schema else nothing) for name, schema in toolbox.schemas.items()]
    start, end = (
        f"<[{tokenizer.special[tag]}]>" if tag in tokenizer.special else _literal(tag) for tag in (OPEN, CLOSE)
    )
    lines = [
        '%llguidance {"no_forcing": true}',  # so that the model spells the markup in the tokens that it learned
        'start: call ("\\n" call)*' if toolbox.takes_several else "start: call",
        f"call: {start} ({' | '.join(calls)}) {end}",
    ]
    if problem := problem_of(lark := "\n".join(lines + grammar.lines)):
        raise BonsaiError(f"the tools' parameters cannot be enforced: {problem}")
    return lark
