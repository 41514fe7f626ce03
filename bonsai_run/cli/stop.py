"""`stop`: ends kept models."""

import os

from bonsai_run import system
from bonsai_run.cli import output
from bonsai_run.daemon import transport as sockets
from bonsai_run.errors import Json, check, warn


def run(given: Json, console: output.Console) -> None:
    wanted = {os.path.realpath(system.model_path(name)) for name in given.get("models", ())}
    statuses = sockets.statuses()
    chosen = [path for path, own in statuses.items() if not wanted or os.path.realpath(own["file"]) in wanted]
    if wanted and not chosen:
        warn("that model is not kept; `bonsai-run ps` lists those that are")
    for path in chosen:
        sockets.end(path, statuses[path]["pid"])
    left = [path for path in (chosen if wanted else sockets.holders()) if sockets.is_listening(path)]
    check((not left, f"a kept model does not answer at {', '.join(left)}; it may be suspended"))
