import errno
import json
import shutil
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest
from sqlalchemy import update

from maculink.auth import accounts
from maculink.backup import create
from maculink.backup.create import create_backup
from maculink.backup.files import compute_checksum
from maculink.backup.manifest import Backup, BackupError, list_backups
from maculink.backup.restore import restore_backup
from maculink.db import copy
from maculink.db.copy import DatabaseCopyError
from maculink.db.migrations import SchemaError
from maculink.db.models.operations import ProcessHeartbeat
from maculink.db.models.studies import AuditEntry, Instance, Study
from maculink.db.types import get_utc_now
from maculink.site import Site
from maculink_models.errors import MaculinkError
from tests.backup.helpers import (
    add_unfinished_work,
    finish_pending_work,
    run_command,
    snapshot_site,
)
from tests.support import factories
from tests.support.external_tools import find_program


def raise_interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("on_postgresql", ["source", "target"])
def test_restored_site_is_identical_and_finishes_work(
    on_postgresql, postgres_url, make_site, make_bare_site, destinations, pacs, backup_directory
):
    settings = {side: {"destinations": destinations} for side in ("source", "target")}
    settings[on_postgresql]["database_url"] = postgres_url
    site, restored = (
        add_unfinished_work(make_site(**settings["source"])),
        make_bare_site(**settings["target"]),
    )
    create_backup(site, backup_directory)

    restore_backup(restored, Backup.find(backup_directory))

    assert snapshot_site(restored) == snapshot_site(site)
    assert finish_pending_work(restored) == ["done"] * 3
    assert len(pacs.received) == 3
    first_id, second_id = (
        factories.receive_instance(restored, factories.make_study_identity()).study_id
        for _ in range(2)
    )
    assert first_id > 1000, "alerts sent since the backup may name the ids that follow 3"
    assert second_id == first_id + 1


def test_backup_check_and_restore_commands(site, image_name, make_bare_site, backup_directory):
    restored = make_bare_site()

    assert "studies: 1; files: 2" in run_command(site, "backup", backup_directory)
    assert "Verified" in run_command(restored, "restore", backup_directory, "--check")
    assert not restored.data_directory.root.exists()
    assert "Restored" in run_command(restored, "restore", backup_directory)

    assert restored.data_directory.get_path(image_name).read_bytes().startswith(b"not an image")
    assert factories.load_rows(restored, AuditEntry)[-1].action == "restore"
    assert (
        backup_directory.stat().st_mode & 0o077
        == restored.data_directory.root.stat().st_mode & 0o077
        == 0
    )


def test_sha256sum_verifies_backup(site, image_name, backup_directory):
    command = [find_program("sha256sum"), "--check", "SHA256SUMS"]
    result = subprocess.run(
        command, cwd=create_backup(site, backup_directory).path, capture_output=True, text=True
    )
    assert result.stdout == f"{image_name}: OK\nmaculink.db: OK\n"


def test_backup_excludes_concurrent_arrivals(
    any_site, make_bare_site, backup_directory, monkeypatch
):
    factories.receive_instance(any_site, factories.make_study_identity())
    before, batches = snapshot_site(any_site), copy._iter_batches

    def receive_between_tables(connection, table):
        yield from batches(connection, table)
        factories.receive_instance(any_site, factories.make_study_identity())

    with monkeypatch.context() as patch:
        patch.setattr(copy, "_iter_batches", receive_between_tables)
        backup = create_backup(any_site, backup_directory)

    restore_backup(restored := make_bare_site(), backup)
    assert snapshot_site(restored) == before


def test_concurrent_retention_leaves_no_dangling_row(
    site, image_name, make_bare_site, backup_directory
):
    factories.receive_instance(site, factories.make_study_identity())

    def delete_all_images():
        with site.write() as session:
            session.execute(update(Instance).values(file=None))
        for path in site.data_directory.root.glob("spool/*/*"):
            path.unlink()

    backup = create_backup(site, backup_directory, on_progress=delete_all_images)

    restore_backup(restored := make_bare_site(), backup)
    (kept,) = [row.file for row in factories.load_rows(restored, Instance) if row.file]
    assert restored.data_directory.get_path(kept).exists()
    assert backup.manifest.lost_files == 0


def test_missing_file_is_reported(site, image_name, backup_directory):
    site.data_directory.delete_file(image_name)

    with pytest.raises(MaculinkError, match=r"1 of the files in .* are damaged or missing"):
        run_command(site, "backup", backup_directory)
    assert Backup.find(backup_directory).manifest.studies == 1


def test_repeat_backup_links_files_and_keeps_lost_ones(site, image_name, backup_directory):
    lost = factories.receive_instance(site, factories.make_study_identity()).file
    first = create_backup(site, backup_directory)
    site.data_directory.delete_file(lost)

    second = create_backup(site, backup_directory)

    assert (second.path / image_name).samefile(first.path / image_name)
    assert not (second.path / image_name).samefile(site.data_directory.get_path(image_name))
    shutil.rmtree(first.path)
    second.verify()
    assert (second.path / lost).exists()


def test_backup_copies_without_hard_link_support(site, image_name, backup_directory, monkeypatch):
    def reject_hard_link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    first = create_backup(site, backup_directory)
    monkeypatch.setattr(Path, "hardlink_to", reject_hard_link)

    second = create_backup(site, backup_directory)

    second.verify()
    assert not (second.path / image_name).samefile(first.path / image_name)


def test_killed_backup_is_ignored_and_cleaned_up(site, image_name, backup_directory, monkeypatch):
    with monkeypatch.context() as patch:
        # A killed process does not clean up.
        patch.setattr(create, "_remove_backup_directory", lambda _: None)
        with pytest.raises(KeyboardInterrupt):
            create_backup(site, backup_directory, on_progress=raise_interrupt)

    for path in (backup_directory, backup_directory / "maculink-unfinished"):
        with pytest.raises(BackupError, match="no finished backup"):
            Backup.find(path)
    created = create_backup(site, backup_directory)
    assert [path for path in backup_directory.iterdir() if path.is_dir()] == [created.path]


def test_concurrent_backup_is_rejected(site, image_name, backup_directory):
    def start_second_backup():
        with pytest.raises(BackupError, match="Another backup is being written"):
            create_backup(site, backup_directory)

    create_backup(site, backup_directory, on_progress=start_second_backup).verify()


def test_keep_prunes_oldest_unless_it_has_more_studies(
    site, image_name, make_site, backup_directory
):
    created = [create_backup(site, backup_directory, keep=2).path for _ in range(3)]
    assert list_backups(backup_directory) == created[1:]

    started_empty = create_backup(make_site(), backup_directory, keep=1)
    assert list_backups(backup_directory) == [*created[1:], started_empty.path]


def test_backup_rejects_missing_site_or_nested_directory(site, make_bare_site, backup_directory):
    with pytest.raises(DatabaseCopyError, match="There is no site in"):
        create_backup(make_bare_site(), backup_directory)
    with pytest.raises(BackupError, match="inside the data directory"):
        create_backup(site, site.data_directory.get_path("backups"))
    assert not backup_directory.exists()


def test_restore_rejects_damaged_backup_before_writing(
    site, image_name, make_bare_site, backup_directory
):
    backup, restored = create_backup(site, backup_directory), make_bare_site()
    for name in (image_name, "maculink.db", "SHA256SUMS", "backup.json"):
        path = backup.path / name
        intact = path.read_bytes()
        for damage in (
            lambda path=path, truncated=intact[:-5]: path.write_bytes(truncated),
            path.unlink,
        ):
            damage()
            with pytest.raises(BackupError, match=f"damaged: {name} is missing or has changed"):
                restore_backup(restored, Backup.find(backup_directory))
        path.write_bytes(intact)
    assert not restored.data_directory.root.exists()


def test_skip_damaged_restores_remaining_files(site, image_name, make_bare_site, backup_directory):
    intact = factories.receive_instance(site, factories.make_study_identity()).file
    (create_backup(site, backup_directory).path / image_name).write_bytes(b"corrupt")

    output = run_command(
        restored := make_bare_site(), "restore", backup_directory, "--skip-damaged"
    )

    assert "Damaged files left out: 1." in output
    assert "lacks" not in output
    assert len(factories.load_rows(restored, Study)) == 2
    assert list(restored.data_directory.root.glob("spool/*/*")) == [
        restored.data_directory.get_path(intact)
    ]


def test_damaged_backup_file_is_copied_again(site, image_name, backup_directory):
    damaged = create_backup(site, backup_directory).path / image_name
    damaged.write_bytes(b"corrupt")
    with pytest.raises(MaculinkError, match="Back up again"):
        run_command(site, "restore", backup_directory, "--check")

    assert create_backup(site, backup_directory).verify() == []


def test_checksum_list_with_path_traversal_is_rejected(site, make_bare_site, backup_directory):
    path = create_backup(site, backup_directory).path
    (path / "SHA256SUMS").write_text(
        f"{compute_checksum(backup_directory / 'maculink.lock')}  ../maculink.lock\n"
    )
    manifest = json.loads((path / "backup.json").read_text())
    manifest["checksum"] = compute_checksum(path / "SHA256SUMS")
    (path / "backup.json").write_text(json.dumps(manifest))

    with pytest.raises(BackupError, match="damaged: SHA256SUMS"):
        restore_backup(make_bare_site(), Backup.open(path))


def test_restore_rejects_site_with_data(site, image_name, any_site, backup_directory):
    accounts.create_user(any_site, "anna", "a long enough password", "clinician")
    before = snapshot_site(any_site)

    with pytest.raises(DatabaseCopyError, match="holds a site's data, and was left untouched"):
        restore_backup(any_site, create_backup(site, backup_directory))
    assert snapshot_site(any_site) == before


def test_restore_into_unused_site_requires_stopped_service(
    site, image_name, any_site, backup_directory
):
    backup = create_backup(site, backup_directory)
    with any_site.write() as session:
        session.add(AuditEntry(actor="maculink", action="activate"))
        session.add(ProcessHeartbeat(name="web-1", role="web", host="eye-server", pid=1))
    with pytest.raises(MaculinkError, match="running on eye-server"):
        restore_backup(any_site, backup)

    with any_site.write() as session:
        session.execute(
            update(ProcessHeartbeat).values(seen_at=get_utc_now() - timedelta(minutes=1))
        )
    restore_backup(any_site, backup)
    assert snapshot_site(any_site) == snapshot_site(site)


def test_interrupted_restore_blocks_start_and_can_be_repeated(
    site, image_name, any_site, backup_directory, monkeypatch
):
    backup = create_backup(site, backup_directory)
    with monkeypatch.context() as patch:
        patch.setattr(copy, "_reset_sequence", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            restore_backup(any_site, backup)

    with pytest.raises(SchemaError, match="holds images, but the database"):
        Site.open(any_site.config)
    restore_backup(any_site, backup)
    assert snapshot_site(any_site) == snapshot_site(site)


def test_restore_after_database_loss_keeps_existing_files(site, image_name, backup_directory):
    backup = create_backup(site, backup_directory)
    newer = factories.receive_instance(site, factories.make_study_identity()).file
    image_path = site.data_directory.get_path(image_name)
    original_content = image_path.read_bytes()
    image_path.write_bytes(b"damaged")
    site.close()
    site.data_directory.database.unlink()

    assert "Images in spool/ that the backup lacks: 1." in run_command(site, "restore", backup.path)

    assert len(factories.load_rows(site, Study)) == 1
    assert image_path.read_bytes() == original_content
    assert site.data_directory.get_path(newer).exists()
    assert [path.read_bytes() for path in site.data_directory.get_path("unclaimed").iterdir()] == [
        b"damaged"
    ]


def test_backup_omits_process_heartbeats(site, make_bare_site, backup_directory):
    with site.write() as session:
        session.add(ProcessHeartbeat(name="web-1", role="web", host="eye-server", pid=1))

    restore_backup(restored := make_bare_site(), create_backup(site, backup_directory))

    assert factories.load_rows(restored, ProcessHeartbeat) == []
