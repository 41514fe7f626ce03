"""The process: turns failures into one message and an exit status."""

import os
import sys
from contextlib import suppress

from bonsai_run.cli_output import Console
from bonsai_run.errors import BonsaiError, UsageError

_TAKE_TEXT = ("-p", "--prompt", "-sys", "--system-prompt", "-r", "--stop")


def _complete_flash_attention(arguments: list[str]) -> list[str]:
    """llama.cpp's -fa comes with a value or without."""
    completed = []
    for before, argument, after in zip(["", *arguments], arguments, [*arguments[1:], "-"], strict=False):
        bare = argument in ("-fa", "--flash-attn") and after.startswith("-") and before not in _TAKE_TEXT
        completed += [argument, "on"] if bare else [argument]
    return completed


def run(arguments: list[str]) -> int:
    console = Console()
    try:
        from typer.main import get_command

        from bonsai_run.cli import app

        # Typer's own main loop would turn a closed pipe into a failure and draw boxes around messages.
        command = get_command(app)
        with command.make_context("bonsai-run", _complete_flash_attention(arguments)) as context:
            command.invoke(context)
    except KeyboardInterrupt:
        console.end_line()
        return 130
    except BrokenPipeError:
        return 0
    except BonsaiError as error:
        console.error(str(error))
        return 2 if isinstance(error, UsageError) else 1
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
    status = run(sys.argv[1:])
    with suppress(OSError, AttributeError):
        sys.stdout.flush()
    os._exit(status)  # tearing down the interpreter and the driver would only keep the GPU for longer


if __name__ == "__main__":
    main()
