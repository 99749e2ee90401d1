"""`maculink check`."""

import json
from dataclasses import asdict

import typer

from maculink.cli.options import AsJson, ConfigFile

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


def run_checks(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Test the settings, database, disk, models and every peer, and say what to fix."""
    from maculink.config.settings import load_config

    settings = load_config(config)

    from maculink.monitoring.preflight import CheckStatus, check_site

    failed_names = []
    for result in check_site(settings, config):
        if as_json:
            print(json.dumps(asdict(result)), flush=True)
        else:
            status = typer.style(f"{result.verdict:<8}", _COLOURS[result.verdict])
            typer.echo(f"{status}{result.name:<19} {result.text}")
        if result.verdict is CheckStatus.FAILED:
            failed_names.append(result.name)
    if failed_names:
        typer.echo(f"To fix: {', '.join(failed_names)}.", err=True)
        raise typer.Exit(1)
