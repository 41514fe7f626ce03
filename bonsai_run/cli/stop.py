"""`stop`: ends kept models."""

import os

from bonsai_run import system
from bonsai_run.cli.console import Console
from bonsai_run.daemon import transport
from bonsai_run.errors import BonsaiError, Json, warn


def run(given: Json, console: Console) -> None:
    files = {os.path.realpath(system.model_path(name)) for name in given.get("models", ())}
    chosen = {
        path: status
        for path, status in transport.statuses().items()
        if not files or os.path.realpath(status.file) in files
    }
    if files and not chosen:
        warn("that model is not kept; `bonsai-run ps` lists those that are")
    for path, status in chosen.items():
        transport.stop_daemon(path, status.pid)
    should_be_gone = list(chosen) if files else transport.socket_paths()
    remaining = [path for path in should_be_gone if not transport.remove_if_stale(path)]
    if remaining:
        raise BonsaiError(
            f"a kept model does not answer at {', '.join(remaining)}; it may be suspended"
        )
