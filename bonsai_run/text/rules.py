"""Loads what judges an answer only for the requests that need it, so that a plain run imports none of that."""

from typing import TYPE_CHECKING

from bonsai_run.options.request import Request

if TYPE_CHECKING:
    from bonsai_run.text.constraint import Constraint
    from bonsai_run.text.tools import Toolbox


def rules_of(request: Request) -> "tuple[Constraint | None, Toolbox | None]":
    """It refuses a broken schema, grammar or tool, and needs no model."""
    constraint = toolbox = None
    if request.is_constrained:
        from bonsai_run.text.constraint import Constraint

        constraint = Constraint(request)
    if request.tools:
        from bonsai_run.text.tools import Toolbox

        toolbox = Toolbox(request)
    return constraint, toolbox
