"""Renders a chat template as its authors' tools would, in a sandbox that also bounds its time and size."""

import json
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes, pass_context
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from bonsai_run.errors import MAX_CHARACTERS, BonsaiError

MAX_SOURCE = 1 << 18  # characters; published templates reach 17,000
MAX_SECONDS = 3  # of processor time
MAX_RENDERED = 4 * MAX_CHARACTERS


@dataclass
class _Spent:
    deadline: float
    output: int = 0  # characters, counted again in each macro or block that they pass through


_spent: ContextVar[_Spent] = ContextVar("spent")


def _check(size: float = 0) -> None:
    if size > MAX_RENDERED:
        raise BonsaiError(f"the chat template swells past the limit of {MAX_RENDERED:,} characters; check it")
    if time.thread_time() > _spent.get().deadline:
        raise BonsaiError(f"the chat template runs past the limit of {MAX_SECONDS} seconds; check it for endless loops")


@pass_context  # so that Jinja does not evaluate it while compiling
def _bounded(_: Context, value: Any) -> Any:
    if isinstance(value, Sized):
        _check(len(value))
    else:
        _check(value.bit_length() << 12 if isinstance(value, int) else 0)
    return value


@pass_context
def _bounded_argument(_: Context, value: Any) -> Any:
    _check(value if isinstance(value, int) else 0)  # it may be a width to pad to
    return value


@pass_context
def _bounded_output(_: Context, value: Any) -> str:
    spent, text = _spent.get(), str(value)
    spent.output += len(text)
    _check(max(len(text), spent.output / 4))
    return text


@pass_context
def _bounded_items(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check()
        yield item


def _through(name: str, node: nodes.Node) -> Any:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Bounds(NodeTransformer):
    """Puts a check on each loop, and on each expression that can make something larger."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        if isinstance(node, nodes.CallBlock | nodes.FilterBlock | nodes.AssignBlock):  # only their bodies may change
            node.body = [self.visit(child) for child in node.body]
            return node
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("bounded_items", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [_through("bounded_output", part) for part in node.nodes]
        elif isinstance(node, nodes.Call | nodes.Filter):
            node.args = [_through("bounded_argument", argument) for argument in node.args]
            for keyword in node.kwargs:
                keyword.value = _through("bounded_argument", keyword.value)
        is_growing = isinstance(node, nodes.Call | nodes.Filter | nodes.Concat | nodes.BinExpr)
        return _through("bounded", node) if is_growing else node


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for one, other in ((left, right), (right, left)):
            if operator == "*" and isinstance(one, Sized) and isinstance(other, int):
                _check(len(one) * other)
        if operator == "**" and isinstance(right, int):
            _check(right << 12)
        return super().call_binop(context, operator, left, right)


class _Generation(Extension):
    """Templates for training mark the assistant's text with this tag."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise BonsaiError(f"the chat template refuses this request: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML


@contextmanager
def _reporting() -> Iterator[None]:
    _spent.set(_Spent(time.thread_time() + MAX_SECONDS))
    try:
        yield
    except BonsaiError:
        raise
    except TemplateSyntaxError as error:
        raise BonsaiError(f"the chat template failed in line {error.lineno}: {error.message}") from error
    except Exception as error:  # a template is a program, and can raise anything
        raise BonsaiError(f"the chat template failed ({error}); try another `template`") from error


@lru_cache(4)
def compile_template(source: str) -> Template:
    if len(source) > MAX_SOURCE:
        raise BonsaiError(f"the chat template is over the limit of {MAX_SOURCE:,} characters; check the file")
    extensions: Any = ["jinja2.ext.loopcontrols", _Generation]
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False)
    for check in (_bounded, _bounded_argument, _bounded_output, _bounded_items):
        sandbox.filters[check.__name__[1:]] = check
    sandbox.filters["tojson"] = _to_json
    helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    with _reporting():
        return sandbox.from_string(_Bounds().visit(sandbox.parse(source)).set_environment(sandbox), helpers)


def render_template(source: str, variables: dict[str, Any]) -> str:
    template = compile_template(source)
    with _reporting():
        _check(len(text := template.render(variables)))
    return text
