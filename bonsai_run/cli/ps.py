"""`ps`: lists the kept models."""

from bonsai_run.cli import output
from bonsai_run.cli.console import Console
from bonsai_run.daemon import transport
from bonsai_run.daemon.protocol import Status
from bonsai_run.errors import Json


def _table_row(status: Status) -> Json:
    minutes, seconds = divmod(round(status.seconds_left), 60)
    return {
        "file": status.file,
        "pid": status.pid,
        "VRAM GB": status.vram_bytes and f"{status.vram_bytes / 1e9:.2f}",
        "running": status.running,
        "time left": f"{minutes}:{seconds:02}",
    }


def run(given: Json, console: Console) -> None:
    statuses = transport.statuses().values()
    if given.get("as_json"):
        output.write_json([status._asdict() for status in statuses])
    elif statuses:
        output.write_table([_table_row(status) for status in statuses])
    elif not console.is_quiet:
        console.say("no model is kept")
