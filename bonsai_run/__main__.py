"""The process: turns failures into one message and an exit status."""

import os
import signal
import sys
from contextlib import suppress

from bonsai_run.cli.output import Console
from bonsai_run.errors import BonsaiError, UsageError
from bonsai_run.system import STOP_SIGNALS, fill_closed_streams


class Terminated(KeyboardInterrupt):
    """Another signal than Ctrl-C's, which is cleaned up after in the same way."""


def _terminate(number: int, _frame: object) -> None:
    raise Terminated(number)


def run(arguments: list[str]) -> int:
    console = Console()
    try:
        from typer.main import get_command

        from bonsai_run.cli.app import app
        from bonsai_run.cli.arguments import review

        # Typer's own main loop would turn a closed pipe into a failure and draw boxes around messages.
        command, warnings = get_command(app), list[str]()
        with command.make_context("bonsai-run", review(command, arguments, warnings.append), obj=warnings) as context:
            command.invoke(context)
    except KeyboardInterrupt as interrupt:
        console.end_line()
        return 128 + (interrupt.args[0] if isinstance(interrupt, Terminated) else signal.SIGINT)
    except BrokenPipeError:
        return 0
    except BonsaiError as error:
        console.error(str(error))
        return 2 if isinstance(error, UsageError) else 1
    except OSError as error:  # such as a full disk under --help
        console.error(f"{error.filename or 'input or output'}: {error.strerror}")
        return 1
    except MemoryError:
        console.error("the machine ran out of memory; lower -c, or use a smaller model")
        return 1
    except Exception as error:
        if not hasattr(error, "exit_code"):  # which Typer's usage errors and --help have
            raise
        if hasattr(error, "format_message"):
            console.error(f"{error.format_message()} (see --help)")
        return int(error.exit_code)
    return 0


def main() -> None:
    # The CPU engine has threads of its own, and starting BLAS's would slow every run.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    fill_closed_streams()
    for number in STOP_SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL:  # `nohup` has its way
            signal.signal(number, _terminate)
    status = run(sys.argv[1:])
    with suppress(OSError, AttributeError):
        sys.stdout.flush()
    os._exit(status)  # tearing down the interpreter and the driver would only keep the GPU for longer


if __name__ == "__main__":
    main()
