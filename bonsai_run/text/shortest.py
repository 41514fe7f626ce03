"""Bounds the shortest text that a pattern, schema or grammar allows.

The libraries unroll counts that must be met, so a line of nested counts could take gigabytes.
"""

import re
from typing import Any

from bonsai_run.errors import BonsaiError, Json

MAX_SHORTEST = 30_000  # characters
_PATTERN_PIECE = re.compile(
    r"\\[pPux]\{\w*\}|\\.|\[(?:\\.|[^\]\\])*+\]|\{(?P<least>[0-9]{1,99})(?:,[0-9]*)?\}|.", re.DOTALL
)


def check_shortest(length: int, what: str) -> int:
    if length > MAX_SHORTEST:
        raise BonsaiError(
            f"{what} is over the limit of {MAX_SHORTEST:,} characters that its counts may demand"
        )
    return length


def unrolled_length(pattern: str) -> int:
    """Returns the size of a regular expression, with each count's least repeats written out."""
    totals = [0]  # For the whole pattern, and for each open group.
    last = 0  # The size of what a count would repeat.
    for piece in _PATTERN_PIECE.finditer(pattern):
        if piece[0] == "(":
            totals.append(0)
            last = 0
        elif piece["least"]:
            repeated = check_shortest(last * max(1, int(piece["least"])), "a pattern")
            totals[-1] += repeated - last
            last = repeated
        elif piece[0] not in "?+*":
            last = totals.pop() if piece[0] == ")" and len(totals) > 1 else 1
            totals[-1] += last
    return sum(totals)


def check_schema_counts(root: Json) -> None:
    """Refuses a flattened schema in which some part's counts demand too long a value."""
    of_definitions: dict[str, int] = {}

    def length_of(part: Any) -> int:
        if not isinstance(part, dict):
            return 1
        members = {name: length_of(each) for name, each in part.get("properties", {}).items()}
        others = ("additionalProperties", "propertyNames", "patternProperties")
        for other in (part.get(key) for key in others):
            for each in other.values() if other is part.get(others[2]) and other else [other]:
                length_of(each)
        alternatives = (part.get(key, ()) for key in ("anyOf", "oneOf", "allOf"))
        item = max(map(length_of, [part.get("items"), *part.get("prefixItems", ())]))
        demands = [
            1 + len(str(part.get("const", ""))) // 8,
            int(part.get("minLength", 0)),
            int(part.get("minProperties", 0)),
            int(part.get("minItems", 0)) * item,
            unrolled_length(part.get("pattern", "")) // 2,
            sum(members.get(name, 1) for name in part.get("required", ())),
            of_definitions.get(part.get("$ref", "").rpartition("/")[2], 1),
            *(length_of(each) for group in alternatives for each in group),
        ]
        return check_shortest(max(demands), "the schema")

    # References mostly point at later definitions, and a second round catches the others.
    for name in [*reversed(root["$defs"]), *root["$defs"]]:
        of_definitions[name] = length_of(root["$defs"][name])
    length_of(root)
