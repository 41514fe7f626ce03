"""Renders a chat template as its authors' tools would, in a sandbox that bounds time and size."""

import json
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import (
    StrictUndefined,
    Template,
    TemplateSyntaxError,
    Undefined,
    UndefinedError,
    meta,
    nodes,
    pass_context,
)
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from bonsai_run.errors import MAX_CHARACTERS, BonsaiError

MAX_SOURCE_CHARACTERS = 1 << 18  # Published templates reach 17,000.
MAX_SECONDS = 3  # of processor time
MAX_RENDERED_CHARACTERS = 4 * MAX_CHARACTERS


@dataclass
class _Budget:
    """What one rendering may still use."""

    deadline: float
    written: int = 0  # Characters count again in each macro or block that they pass through.


_budget: ContextVar[_Budget] = ContextVar("budget")


def _enforce_limits(size: float = 0) -> None:
    """Raises if a value of that size is too large, or if the time is up."""
    if size > MAX_RENDERED_CHARACTERS:
        raise BonsaiError(
            f"the chat template swells past the limit of {MAX_RENDERED_CHARACTERS:,} characters; "
            "check it"
        )
    if time.thread_time() > _budget.get().deadline:
        raise BonsaiError(
            f"the chat template runs past the limit of {MAX_SECONDS} seconds; "
            "check it for endless loops"
        )


@pass_context  # This keeps Jinja from evaluating the filter while it compiles.
def _bounded(_: Context, value: Any) -> Any:
    if isinstance(value, Sized):
        _enforce_limits(len(value))
    else:
        _enforce_limits(value.bit_length() << 12 if isinstance(value, int) else 0)
    return value


@pass_context
def _bounded_argument(_: Context, value: Any) -> Any:
    _enforce_limits(value if isinstance(value, int) else 0)  # It may be a width to pad to.
    return value


@pass_context
def _bounded_output(_: Context, value: Any) -> str:
    text = str(value)
    budget = _budget.get()
    budget.written += len(text)
    _enforce_limits(max(len(text), budget.written / 4))
    return text


@pass_context
def _bounded_items(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _enforce_limits()
        yield item


def _filtered(name: str, node: nodes.Node) -> Any:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _LimitInserter(NodeTransformer):
    """Puts a filter on each loop, and on each expression that can make something larger."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        if isinstance(node, nodes.CallBlock | nodes.FilterBlock | nodes.AssignBlock):
            # Jinja expects these blocks' own call or filter as it is, so only the body changes.
            node.body = [self.visit(child) for child in node.body]
            return node
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _filtered("bounded_items", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [_filtered("bounded_output", part) for part in node.nodes]
        elif isinstance(node, nodes.Call | nodes.Filter):
            node.args = [_filtered("bounded_argument", argument) for argument in node.args]
            for keyword in node.kwargs:
                keyword.value = _filtered("bounded_argument", keyword.value)
        is_growing = isinstance(node, nodes.Call | nodes.Filter | nodes.Concat | nodes.BinExpr)
        return _filtered("bounded", node) if is_growing else node


class _Sandbox(ImmutableSandboxedEnvironment):
    """Refuses a repetition or a power that would be too large, before it is computed."""

    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for one, other in ((left, right), (right, left)):
            if operator == "*" and isinstance(one, Sized) and isinstance(other, int):
                _enforce_limits(len(one) * other)
        if operator == "**" and isinstance(right, int):
            _enforce_limits(right << 12)
        return super().call_binop(context, operator, left, right)


class _GenerationTag(Extension):
    """Accepts `{% generation %}`, with which templates for training mark the assistant's text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise BonsaiError(f"the chat template refuses this request: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's would escape HTML.


@contextmanager
def _limited() -> Iterator[None]:
    """Starts a new budget, and turns whatever a template raises into a BonsaiError."""
    _budget.set(_Budget(time.thread_time() + MAX_SECONDS))
    try:
        yield
    except BonsaiError:
        raise
    except TemplateSyntaxError as error:
        raise BonsaiError(
            f"the chat template failed in line {error.lineno}: {error.message}"
        ) from error
    except UndefinedError as error:
        raise BonsaiError(
            f"the chat template lacks a value: {error}; try another `template`"
        ) from error
    except Exception as error:  # A template is a program, and can raise anything.
        raise BonsaiError(f"the chat template failed ({error}); try another `template`") from error


@lru_cache(4)
def compile_template(source: str, is_strict: bool = False) -> Template:
    """Compiles a template. With `is_strict`, using a value that is absent is an error."""
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise BonsaiError(
            f"the chat template is over the limit of {MAX_SOURCE_CHARACTERS:,} characters; "
            "check the file"
        )
    extensions: Any = ["jinja2.ext.loopcontrols", _GenerationTag]
    sandbox = _Sandbox(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=extensions,
        optimized=False,
        undefined=StrictUndefined if is_strict else Undefined,
        keep_trailing_newline=is_strict,
    )
    sandbox.filters.update(
        bounded=_bounded,
        bounded_argument=_bounded_argument,
        bounded_output=_bounded_output,
        bounded_items=_bounded_items,
        tojson=_to_json,
    )
    functions = {
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    with _limited():
        tree = _LimitInserter().visit(sandbox.parse(source))
        return sandbox.from_string(tree.set_environment(sandbox), functions)


def variables_of(source: str) -> set[str]:
    """Returns the names that a template takes from outside."""
    sandbox = compile_template(source, True).environment
    with _limited():
        return meta.find_undeclared_variables(
            _LimitInserter().visit(sandbox.parse(source)).set_environment(sandbox)
        )


def render_template(source: str, variables: dict[str, Any], is_strict: bool = False) -> str:
    template = compile_template(source, is_strict)
    with _limited():
        text = template.render(variables)
        _enforce_limits(len(text))
    return text
