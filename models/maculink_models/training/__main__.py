"""`train` and `evaluate` on a machine without the service, for image files only."""

import sys

import typer

from maculink_models.errors import MaculinkError
from maculink_models.training.cli import build_evaluate_command, build_train_command

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, no_args_is_help=True)
app.command()(build_train_command(read_dicom=None))
app.command()(build_evaluate_command(read_dicom=None))

try:
    app()
except MaculinkError as error:
    sys.exit(str(error))
