"""Damage in the data directory or in a backup must never cost the only good copy of a file."""

import shutil

import pytest

from maculink.backup.collector import FileProblem
from maculink.backup.create import create_backup
from maculink.backup.manifest import list_backups
from maculink.backup.restore import restore_backup
from maculink.db.models.studies import ReportFile
from maculink.grading.model_registry import activate_bundle
from maculink_models.errors import MaculinkError
from maculink_models.runtime.bundle import Bundle, find_bundle
from tests.backup.helpers import run_command
from tests.support import factories
from tests.support.job_runner import run_queued_jobs


def flip_last_byte(path):
    """Damage the file in place, with no change of size."""
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize("subdirectory", ["spool", "reports"])
@pytest.mark.parametrize("damage", [flip_last_byte, lambda path: path.write_bytes(b"")])
def test_rotation_keeps_good_copy_of_damaged_file(
    site, subdirectory, damage, make_bare_site, backup_directory
):
    factories.create_graded_study(site, factories.make_study_identity(), factories.make_line_scan())
    run_queued_jobs(site)
    assert factories.load_rows(site, ReportFile)
    path = next(site.data_directory.root.glob(f"{subdirectory}/*/*"))
    name, original_content = str(path.relative_to(site.data_directory.root)), path.read_bytes()
    create_backup(site, backup_directory)
    damage(path)

    for _ in range(2):
        backup = create_backup(site, backup_directory, keep=1)

    assert backup.problems == {name: FileProblem.RECOVERED}
    assert list_backups(backup_directory) == [backup.path]
    restore_backup(restored := make_bare_site(), backup)
    assert restored.data_directory.get_path(name).read_bytes() == original_content


def test_good_copy_is_taken_from_any_earlier_backup(site, image_name, backup_directory):
    create_backup(site, backup_directory)
    newer_copy = create_backup(site, backup_directory).path / image_name
    newer_copy.unlink()  # break the hard link
    newer_copy.write_bytes(b"corrupt")
    flip_last_byte(site.data_directory.get_path(image_name))

    assert create_backup(site, backup_directory, keep=1).verify() == []


def test_file_damaged_before_first_backup_is_never_verified(site, image_name, backup_directory):
    path = site.data_directory.get_path(image_name)
    flip_last_byte(path)

    with pytest.raises(MaculinkError, match=r"1 of the files in .* are damaged"):
        run_command(site, "backup", backup_directory)
    with pytest.raises(MaculinkError, match="These files are damaged"):
        run_command(site, "restore", backup_directory, "--check")

    flip_last_byte(path)
    run_command(site, "backup", backup_directory)
    assert "Verified" in run_command(site, "restore", backup_directory, "--check")


def test_incomplete_backup_is_not_verified(site, image_name, backup_directory):
    site.data_directory.delete_file(image_name)
    create_backup(site, backup_directory)

    with pytest.raises(MaculinkError, match="incomplete: 1 of"):
        run_command(site, "restore", backup_directory, "--check")


@pytest.mark.parametrize(
    "damage", [lambda path: flip_last_byte(path / "weights.safetensors"), shutil.rmtree]
)
def test_rotation_keeps_good_copy_of_damaged_bundle(site, damage, backup_directory):
    bundle = activate_bundle(site, find_bundle("oct-motozawa"), "admin")
    create_backup(site, backup_directory)
    damage(bundle.path)

    backup = create_backup(site, backup_directory, keep=1)

    assert backup.problems == {f"bundles/{bundle.version}": FileProblem.RECOVERED}
    assert Bundle.open(backup.path / "bundles" / bundle.version).version == bundle.version


def test_backup_with_damaged_checksum_list_is_not_pruned(site, image_name, backup_directory):
    first = create_backup(site, backup_directory)
    flip_last_byte(first.path / "SHA256SUMS")
    site.data_directory.delete_file(image_name)

    create_backup(site, backup_directory, keep=1)

    assert (first.path / image_name).exists()
