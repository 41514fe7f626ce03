"""The command's process: runs a command, and turns a failure into a message and an exit status."""

import gc
import os
import signal
import sys
import warnings
from contextlib import suppress
from importlib import import_module

from bonsai_run import __version__
from bonsai_run.cli import signals
from bonsai_run.cli.commands import MAIN, ConsoleOptions
from bonsai_run.cli.console import Console
from bonsai_run.cli.output import write
from bonsai_run.cli.parser import CommandLine, command_named
from bonsai_run.errors import BonsaiError, BonsaiWarning, UsageError, message_of
from bonsai_run.system import fill_closed_streams, warm_up

# With any of these options, this process may never use the first GPU.
_MAY_SPARE_THE_GPU = {"device", "gpu_layers", "help", "help_all", "version", "dry_run"}
_MAY_SPARE_THE_GPU |= {"completion_bash", "completion_zsh", "completion_powershell"}


def _will_use_first_gpu(line: CommandLine) -> bool:
    if line.command is not MAIN or not line.words or line.may_keep_model:
        return False
    return line.option_names.isdisjoint(_MAY_SPARE_THE_GPU)


def _dispatch(words: list[str], console: Console) -> None:
    if words[:1] == ["help"]:
        words = [*words[1:2], "--help"]
    console.users_texts.append(words)
    command = command_named(words[0]) if words else MAIN
    line = CommandLine(command, words if command is MAIN else words[1:])
    console.command = line.command
    if _will_use_first_gpu(line):
        warm_up("auto")  # Creating the context overlaps with importing Typer.

    # Warnings wait until it is known whether -q was given.
    with warnings.catch_warnings(record=True) as early_warnings:
        given = line.parse()
    options = ConsoleOptions.from_given(given)
    is_quiet = options.quiet or (options.log_disable and not options.verbose)
    console.configure(is_quiet, options.verbose)
    for warning in early_warnings:
        console.warn(warning.message)

    if options.help or options.help_all:
        from bonsai_run.cli.help import help_text

        write(help_text(line.command, options.help_all))
    elif options.version:
        write(f"bonsai-run {__version__}\n")
    elif options.completed_shell:
        from bonsai_run.cli.completion import completion_script

        write(completion_script(options.completed_shell))
    else:
        import_module(f"bonsai_run.cli.{line.command.name}").run(given, console)


def run(words: list[str]) -> int:
    """Runs a command line, and returns its exit status."""
    console = Console()
    warnings.simplefilter("always", BonsaiWarning)
    warnings.showwarning = lambda message, *_, **__: console.warn(message)
    try:
        try:
            _dispatch(words, console)
        finally:  # A library may have made another error of the interrupt.
            signals.raise_if_received()
    except KeyboardInterrupt as interrupt:
        console.end_line()
        number = interrupt.number if isinstance(interrupt, signals.Interrupt) else signal.SIGINT
        return 128 + number
    except BrokenPipeError:
        return 0
    except (BonsaiError, OSError, MemoryError) as error:
        console.error(message_of(error))
        return 2 if isinstance(error, UsageError) else 1
    return 0


def run_process() -> None:
    # The CPU engine has threads of its own, and starting BLAS's would slow every run.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports make little garbage. `cli.loading.new_model` turns the collector on again.
    gc.disable()
    fill_closed_streams()
    signals.install()
    status = run(sys.argv[1:])
    with suppress(OSError, AttributeError):
        sys.stdout.flush()
    # Tearing down the interpreter and the driver would only hold the GPU for longer.
    os._exit(status)
