"""A tool, a template that shows it, and a model that calls it."""

import json

from tests.support.models import write_scripted

TEMPLATE = (
    "{{ tools|tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function|tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant{{ ':' if messages[-1].role == 'tool' else '\\n' }}"
)
PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "metric": {"type": "boolean"},
    "hours": {"$ref": "#/$defs/hours"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "$defs": {"hours": {"type": "array"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "<b>Météo</b>", "parameters": PARAMETERS},
    }
]
JSON_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'


def tagged(**arguments):
    parameters = "".join(
        f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items()
    )
    return f"<tool_call>\n<function=weather>\n{parameters}</function>\n</tool_call>"


def write_caller(folder):
    """It calls the tool once, and then answers."""
    chains = ["\n", "Let me see.\n", JSON_CALL, "<|im_end|>"], [":", "It is sunny.", "<|im_end|>"]
    (folder / "tools.json").write_text(json.dumps(TOOLS))
    return write_scripted(folder / "caller.gguf", *chains, **{"tokenizer.chat_template": TEMPLATE})
