"""What a schema blocks while decoding, and what is caught afterwards."""

import datetime
import decimal
import ipaddress
import json
import pathlib
import random
from typing import Annotated, Any, Literal

import pydantic
import pytest

from bonsai_run import BonsaiError
from tests.support.shapes import verdict

NUMBER, INTEGER, STRING = ({"type": kind} for kind in ("number", "integer", "string"))
PAIR = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}


def text(**keywords):
    return STRING | keywords


# A schema, then values that fit, that are blocked, and that are caught.
CASES = {
    "lengths": (text(minLength=2, maxLength=3), ["ab", "盆栽木"], ["a", "abcd"], []),
    "pattern": (text(pattern=r"^\p{L}\d$"), ["é1"], ["1é", "é٣", "é1\n"], []),
    "look-ahead": (text(pattern=r"^(?!a(b|[)]))(?=\w$|.\d)[a-c]\d?$"), ["a1", "b"], ["z"], []),
    "what a look-ahead forbids": (text(pattern=r"^(?!no)[a-z]+$"), ["yes"], ["Y"], ["none"]),
    "back-reference": (text(pattern=r"^(\w)\1$"), ["aa"], [1], ["ab", "éé", "aa\n"]),
    "formats": (
        text(format="date-time"),
        ["2024-02-29T10:00:00Z"],
        ["today"],
        ["2023-02-29T10:00:00Z"],
    ),
    "iri": (text(format="iri"), ["http://bücher.example/木"], [], ["no scheme"]),
    "duration": (text(format="duration"), ["P1Y2M3DT4H5M6S", "P2W", "PT1M"], ["P", "1 day"], []),
    "no duration": (
        STRING | {"not": {"format": "duration"}},
        ["P", "P1DT", "PT1D", "1D"],
        [],
        ["PT1.5S", "-P1Y2D"],
    ),
    "unknown words": (text(format="colour", unit="kg"), ["red"], [1], []),
    "cents": (NUMBER | {"multipleOf": 0.01}, [19.99, 3], [0.001], []),
    "huge bound": (INTEGER | {"maximum": 10**18 - 1}, [10**18 - 1], [10**19], [10**18]),
    "401 digits": (INTEGER | {"minimum": 10**400}, [10**400], [0.5], [1]),
    "huge constant": ({"const": 2**53 + 1}, [2**53 + 1], [7], [2**53]),
    "draft 4": (NUMBER | {"minimum": 1, "exclusiveMinimum": True}, [1.5], [1], []),
    "draft 7": (
        {"type": "array", "items": [INTEGER], "additionalItems": False},
        [[1]],
        [[1, 2], ["a"]],
        [],
    ),
    "dependencies": (
        PAIR | {"dependencies": {"a": ["b"]}},
        [{"a": 1, "b": 2}, {"b": 1}],
        [[]],
        [{"a": 1}],
    ),
    "nullable": (text(nullable=True), [None, "a"], [1], []),
    "closed": (PAIR, [{"b": 1}], [{"c": 1}], []),
    "counts": (
        {"additionalProperties": NUMBER, "minProperties": 1, "maxProperties": 1},
        [{"a": 1}],
        [{}],
        [],
    ),
    "key patterns": (
        {"patternProperties": {r"^\p{Lu}": NUMBER}, "additionalProperties": False},
        [{"É": 1}],
        [{"é": 1}],
        [],
    ),
    "key names": (
        {"propertyNames": {"enum": ["a"]}, "additionalProperties": NUMBER},
        [{"a": 1}],
        [{"b": 1}],
        [],
    ),
    "oneOf": ({"oneOf": [INTEGER, NUMBER]}, [1.5], ["a"], [1]),
    "not": (INTEGER | {"not": {"const": 3}}, [4], ["a"], [3]),
    "if": (INTEGER | {"if": {"minimum": 5}, "then": {"multipleOf": 5}}, [3, 10], [], [7]),
    "contains": ({"type": "array", "contains": {"const": 1}}, [[2, 1]], [1], [[2]]),
    "references": (
        {
            "$id": "https://x.example/s",
            "prefixItems": [{"$ref": "#n"}, {"$ref": "s#/x/0"}],
            "x": [INTEGER | {"$anchor": "n"}],
        },
        [[1, 2]],
        [["a"], [1, "a"]],
        [],
    ),
    "keys named as keywords": (
        {"properties": {"$ref": STRING, "id": INTEGER}},
        [{"$ref": "a", "id": 1}],
        [{"id": "a"}],
        [],
    ),
    "2,900 optional keys": (
        {"properties": {f"k{i}": INTEGER for i in range(2900)}},
        [{"k9": 1, "k2899": 2}],
        [{"x": 1}],
        [],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_keywords(name):
    schema, *values = CASES[name]
    for want, some in zip(("fits", "blocked", "caught"), values, strict=True):
        assert [
            verdict(json.dumps(value, ensure_ascii=False), json_schema=schema) for value in some
        ] == [want] * len(some)


def test_a_key_may_not_come_twice():
    assert (
        verdict('{"a": 1, "\\u0061": 2}', json_schema={})
        != "fits"
        != verdict('{"a": 1, "a": 2}', json_schema={})
    )


def test_every_number_within_bounds_can_be_written():
    draw = random.Random(0)
    for _ in range(150):
        low, high = sorted(round(draw.uniform(-3, 3), draw.randint(0, 3)) for _ in range(2))
        keys = (
            draw.choice(["minimum", "exclusiveMinimum"]),
            draw.choice(["maximum", "exclusiveMaximum"]),
        )
        near = {
            round(edge + step, digits)
            for edge in (low, high, 0)
            for step in (-0.1, -0.01, 0, 0.01, 0.1)
            for digits in (None, 1, 2)
        }
        for value in near if low < high else ():
            fits = (
                low < value < high
                or (value, keys[0]) == (low, "minimum")
                or (value, keys[1]) == (high, "maximum")
            )
            schema = NUMBER | dict(zip(keys, (low, high), strict=True))
            assert (verdict(json.dumps(value or 0), json_schema=schema) == "fits") == fits, (
                schema,
                value,
            )


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    parts: list[Annotated["Leaf | Branch", pydantic.Field(discriminator="kind")]]


EVERYDAY = [
    (set[int], [1, 2]),
    (frozenset[str], ["a"]),
    (tuple[int, str], [1, "a"]),
    (dict[int, float], {"1": 1.5}),
    (dict[Literal["a", "b"], Any], {"b": None}),
    (decimal.Decimal, "19.90"),
    (Annotated[decimal.Decimal, pydantic.Field(max_digits=5, decimal_places=2)], "1.25"),
    (datetime.datetime, "2024-01-02T03:04:05Z"),
    (datetime.time, "03:04:05Z"),
    (datetime.timedelta, "P1DT2H"),
    (ipaddress.IPv4Network, "10.0.0.0/8"),
    (pathlib.Path, "a/b"),
    (bytes, "ab"),
    (pydantic.UUID4, "9f1c2d3e-4a5b-4c6d-8e7f-0a1b2c3d4e5f"),
    (pydantic.HttpUrl, "https://a.example/b"),
    (pydantic.SecretStr, "a"),
    (pydantic.PositiveFloat, 0.5),
    (pydantic.Json[list[int]], "[1]"),
    (pydantic.JsonValue, {"a": [1]}),
    (Annotated[int, pydantic.Field(ge=-(2**63), lt=2**64)], 2**64 - 1),
    (Branch, {"kind": "branch", "parts": [{"kind": "leaf"}, {"kind": "branch", "parts": []}]}),
]


@pytest.mark.parametrize(("kind", "value"), EVERYDAY, ids=range(len(EVERYDAY)))
def test_what_pydantic_writes_for_everyday_types(kind, value):
    assert (
        verdict(json.dumps({"v": value}), json_schema=pydantic.create_model("M", v=(kind, ...)))
        == "fits"
    )


def test_a_union_must_say_its_tag():
    assert verdict('{"kind": "branch", "parts": [{}]}', json_schema=Branch) == "blocked"


def test_checking_that_takes_too_long_is_a_failure(monkeypatch):
    monkeypatch.setattr("bonsai_run.text.validate.MAX_SECONDS", 0.1)
    doubling = [{"allOf": [{"$ref": f"#/d/{i + 1}"}] * 2} for i in range(60)]
    assert (
        verdict("1", json_schema={"not": {"not": {"$ref": "#/d/0"}}, "d": [*doubling, {}]})
        == "caught"
    )
    with pytest.raises(BonsaiError, match="points outside"):
        verdict("1", json_schema={"$ref": "https://json-schema.org/draft/2020-12/schema"})
