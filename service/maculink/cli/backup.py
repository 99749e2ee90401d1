"""`maculink backup`, `restore` and `move-database`."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from maculink.cli.options import ConfigFile, get_operator_name, load_site
from maculink_models.errors import MaculinkError

if TYPE_CHECKING:
    from maculink.backup.manifest import Backup


def back_up_site(
    backup_directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="The directory to add a dated backup to.")
    ],
    config: ConfigFile = None,
    keep: Annotated[
        int | None, typer.Option(min=1, help="Delete older backups, leaving this many.")
    ] = None,
) -> None:
    """Back up the database, images, reports and bundles. The service may keep running."""
    from maculink.backup.create import create_backup
    from maculink.cli.console import show_progress

    with closing(load_site(config)) as site, show_progress("Backing up") as on_progress:
        backup = create_backup(site, backup_directory, keep, on_progress)
    print(f"Made {_describe_backup(backup)}.")
    for name, problem in backup.problems.items():
        print(f"{name}: {problem.value}")
    if backup.problems:
        raise MaculinkError(
            f"{len(backup.problems):,} of the files in {site.data_directory.root} are damaged or "
            "missing. Check that disk, then copy each from the backup, or send its study again."
        )


def restore_site(
    backup_path: Annotated[
        Path, typer.Argument(metavar="DIR", help="A backup, or a directory of them for the newest.")
    ],
    config: ConfigFile = None,
    check: Annotated[bool, typer.Option("--check", help="Only verify the backup.")] = False,
    skip_damaged: Annotated[
        bool, typer.Option("--skip-damaged", help="Continue without damaged images and reports.")
    ] = False,
) -> None:
    """Verify a backup, and restore it into a site that holds no data."""
    from maculink.audit import commit_audit_entry
    from maculink.backup.manifest import Backup
    from maculink.backup.restore import restore_backup
    from maculink.cli.console import show_progress

    backup = Backup.find(backup_path)
    if check:
        _verify_backup(backup)
        return
    with closing(load_site(config)) as site:
        with show_progress("Verifying and restoring", 2 * backup.manifest.files) as on_progress:
            result = restore_backup(site, backup, on_progress, skip_damaged=skip_damaged)
        commit_audit_entry(site, get_operator_name(), "restore", detail=backup.path.name)
    print(f"Restored {_describe_backup(backup)} into {site.data_directory.root}.")
    print("Start the service: it finishes the pending work. Send again what has arrived since.")
    if count := result.skipped_file_count:
        print(f"Damaged files left out: {count:,}. `restore --check` lists them.")
    if count := backup.manifest.lost_files:
        print(f"Files that were already missing when the backup was made: {count:,}.")
    if count := result.newer_image_count:
        print(f"Images in spool/ that the backup lacks: {count:,}. Tonight they go to unclaimed/.")


def move_database(
    url: Annotated[
        str, typer.Argument(metavar="URL", help="An empty database: postgresql://user@host/name.")
    ],
    config: ConfigFile = None,
) -> None:
    """Move a stopped site from SQLite to PostgreSQL."""
    from pydantic import SecretStr

    from maculink.audit import commit_audit_entry
    from maculink.backup import move_database as database_move
    from maculink.cli.console import show_progress
    from maculink.db.engine import parse_url
    from maculink.site import Site

    parse_url(url)
    with closing(load_site(config)) as site:
        target_config = site.config.model_copy(update={"database_url": SecretStr(url)})
        with closing(Site(target_config)) as target:
            with show_progress("Copying and comparing"):
                result = database_move.move_database(site, target)
            commit_audit_entry(target, get_operator_name(), "move database", detail="from SQLite")
    row_count = sum(result.row_counts.values())
    print(f"Copied and compared {row_count:,} rows in {len(result.row_counts)} tables.")
    print(f"The SQLite file is kept as {result.old_file}.")
    print(f"Now set database_url to {target.database}, and start the service.")


def _verify_backup(backup: Backup) -> None:
    from maculink.cli.console import show_progress

    with show_progress("Verifying", backup.manifest.files) as on_progress:
        damaged_names = backup.verify(on_progress, skip_damaged=True)
    if damaged_names:
        print(*(backup.path / name for name in damaged_names), sep="\n")
        raise MaculinkError(
            "These files are damaged. Back up again: that takes a good copy where one exists."
        )
    if lost_count := backup.manifest.lost_files:
        raise MaculinkError(
            f"The backup {backup.path} is undamaged but incomplete: {lost_count:,} of the site's "
            "files were already missing when it was made."
        )
    print(f"Verified {_describe_backup(backup)}.")


def _describe_backup(backup: Backup) -> str:
    manifest = backup.manifest
    counts = f"studies: {manifest.studies:,}; files: {manifest.files:,}"
    return f"{backup.path} (as of {manifest.made_at:%Y-%m-%d %H:%M} UTC; {counts})"
