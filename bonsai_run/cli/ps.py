"""`ps`: the kept models."""

from bonsai_run.cli import output
from bonsai_run.daemon import transport as sockets
from bonsai_run.errors import Json


def _for_reading(status: Json) -> Json:
    minutes, seconds = divmod(round(status["seconds_left"]), 60)
    return {
        "file": status["file"],
        "pid": status["pid"],
        "VRAM GB": status["vram_bytes"] and f"{status['vram_bytes'] / 1e9:.2f}",
        "running": status["running"],
        "time left": f"{minutes}:{seconds:02}",
    }


def run(given: Json, console: output.Console) -> None:
    statuses = list(sockets.statuses().values())
    if given.get("as_json"):
        output.write_json(statuses)
    elif statuses:
        output.write_table(list(map(_for_reading, statuses)))
    elif not console.quiet:
        console.say("no model is kept")
