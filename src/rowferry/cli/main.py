"""The program: it readies the process, runs a command, and turns errors into exit codes."""

import gc
import io
import sys
from contextlib import suppress

import click

from rowferry.cli import job_commands, run_commands
from rowferry.core.errors import Halt, RowferryError, StaleOwner
from rowferry.files.standard_streams import replace_closed_streams

OPEN_FILES = 10_240
"""Room for the greatest concurrency on several origins. macOS refuses more."""


@click.group(
    commands=[*job_commands.COMMANDS, *run_commands.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="rowferry")
def commands() -> None:
    """Move rows between files, databases and HTTP APIs, and always know what happened to each."""


def main() -> None:
    _prepare_process()
    try:
        # On Windows click would expand globs, and put the values of variables into a --from-curl command.
        commands(prog_name="rowferry", standalone_mode=False, windows_expand_args=False)
    except click.ClickException as error:
        error.show()
        sys.exit(2)
    except click.Abort:
        sys.exit(130)
    except (RowferryError, OSError) as error:
        from rowferry.cli.terminal import say

        say(f"{'Halted' if isinstance(error, Halt) else 'Error'}: {error}")
        sys.exit(3 if isinstance(error, Halt | StaleOwner) else 2)


def _prepare_process() -> None:
    replace_closed_streams()
    gc.set_threshold(50_000, 20, 20)  # rows are many, short-lived and hold no cycles
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A redirected --dry-run must hold the requests' own bytes.
        if sys.platform == "win32" or not sys.stdout.isatty():
            sys.stdout.reconfigure(encoding="utf-8", newline="\n")
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.platform != "win32":
        import resource

        # Each connection is an open file, and macOS allows a process 256 until it asks for more.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
        if soft != resource.RLIM_INFINITY and soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
