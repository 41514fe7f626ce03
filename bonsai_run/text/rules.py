"""Builds a request's constraint and tools, and imports their code only if the request has any."""

from typing import TYPE_CHECKING, NamedTuple

from bonsai_run.options.request import Request

if TYPE_CHECKING:
    from bonsai_run.text.constraint import Constraint
    from bonsai_run.text.tools import Toolbox


class Rules(NamedTuple):
    """What an answer must keep to."""

    constraint: "Constraint | None" = None
    toolbox: "Toolbox | None" = None

    @property
    def instruction(self) -> str:
        """What the prompt should tell the model about the constraint."""
        return self.constraint.instruction if self.constraint else ""


NO_RULES = Rules()


def rules_of(request: Request) -> Rules:
    """Returns a request's rules, or refuses a broken schema, grammar or tool. It needs no model."""
    constraint = None
    toolbox = None
    if request.is_constrained:
        from bonsai_run.text.constraint import Constraint

        constraint = Constraint(request)
    if request.tools:
        from bonsai_run.text.tools import Toolbox

        toolbox = Toolbox(request)
    return Rules(constraint, toolbox)
