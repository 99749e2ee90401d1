"""The `maculink` program. Each command imports what it needs only when it is run."""

import io
import os
import signal
import sys
from collections.abc import Callable, Mapping
from typing import Annotated

import typer

from maculink.cli import (
    backfill,
    backup,
    check,
    demo,
    evaluate,
    export,
    grade,
    models,
    regrade,
    serve,
    studies,
    training,
    users,
)
from maculink_models.errors import MaculinkError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_COMMANDS_BY_PANEL: dict[str, Mapping[str, Callable[..., object]]] = {
    "Grade": {"demo": demo.demo, "serve": serve.run_service, "grade": grade.grade},
    "Studies": {
        "studies": studies.studies,
        "withdraw": studies.withdraw,
        "retry": studies.retry,
        "release": studies.release,
        "export": export.export,
        "regrade": regrade.regrade,
        "backfill": backfill.backfill,
    },
    "Models": {"train": training.train, "evaluate": evaluate.evaluate},
    "Site": {
        "check": check.run_checks,
        "backup": backup.back_up_site,
        "restore": backup.restore_site,
        "move-database": backup.move_database,
    },
}
for _panel, _commands in _COMMANDS_BY_PANEL.items():
    for _name, _function in _commands.items():
        app.command(_name, rich_help_panel=_panel)(_function)
app.add_typer(models.app, name="models", rich_help_panel="Models")
app.add_typer(users.app, name="users", rich_help_panel="Site")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"maculink {version('maculink')}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """AMD triage for eye clinics: scans in over DICOM, reports and heatmaps back in PACS."""


def main() -> None:
    """Run the program. An expected error prints one line on stderr, with no traceback."""
    os.umask(0o077)  # any output file may contain patient data
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as on Ctrl-C
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names outside the locale
    try:
        sys.exit(app(prog_name="maculink", standalone_mode=False))
    except typer.TyperException as error:
        # Given no arguments, a command group has printed its help, and the message is empty.
        if message := " ".join(error.format_message().replace("Value error, ", "").split()):
            print(f"maculink: {message.rstrip('.')} (see --help)", file=sys.stderr)
        sys.exit(error.exit_code)
    except typer.Abort:
        sys.exit(1)
    except MaculinkError as error:
        sys.exit(f"maculink: {error}")
    except OSError as error:
        suffix = f": {error.filename}" if error.filename else ""
        sys.exit(f"maculink: {error.strerror or error}{suffix}")
