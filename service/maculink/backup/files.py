"""Checksums and durable copies of files."""

import errno
import hashlib
import os
from pathlib import Path

from maculink.data_directory import fsync_path

_CHUNK_BYTES = 2**20


def compute_checksum(path: Path) -> str:
    """Return the file's hexadecimal SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def has_checksum(path: Path, checksum: str) -> bool:
    """Return whether the file has `checksum`; false if it is missing or gives an I/O error."""
    try:
        return compute_checksum(path) == checksum
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EIO):
            return False
        raise


def copy_file(source: Path, target: Path) -> str:
    """Copy `source` durably to the new file `target`, with its mtime. Return its checksum."""
    digest = hashlib.sha256()
    with source.open("rb") as source_file, target.open("xb") as target_file:
        while chunk := source_file.read(_CHUNK_BYTES):
            digest.update(chunk)
            target_file.write(chunk)
        target_file.flush()
        stat = os.fstat(source_file.fileno())
        os.utime(target_file.fileno(), ns=(stat.st_atime_ns, stat.st_mtime_ns))
        os.fsync(target_file.fileno())
    return digest.hexdigest()


def fsync_directories(root: Path) -> None:
    for directory, _, _ in root.walk():
        fsync_path(directory)
