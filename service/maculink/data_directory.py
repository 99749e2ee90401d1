"""The data directory. File names are random, so no text from a sender becomes part of a path."""

import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from maculink_models.errors import MaculinkError

StorageSubdirectory = Literal["spool", "reports"]

_LOW_SPACE_FACTOR = 3
"""Space counts as low below this multiple of the reserve."""
_MIN_RESERVED_INODES = 16


@dataclass(frozen=True)
class DiskStatus:
    """Free space and inodes against the reserve, which is kept for reports and the database."""

    free_bytes: int
    free_inodes: int | None
    """None on a file system with no inode limit."""
    reserve_mb: int

    @property
    def usable_mb(self) -> float:
        """The free space above the reserve."""
        return self.free_bytes / 2**20 - self.reserve_mb

    @property
    def reserved_inodes(self) -> int:
        """One inode for each reserved megabyte."""
        return max(self.reserve_mb, _MIN_RESERVED_INODES)

    @property
    def is_out_of_space(self) -> bool:
        return self.usable_mb <= 0

    @property
    def is_out_of_inodes(self) -> bool:
        return self.free_inodes is not None and self.free_inodes <= self.reserved_inodes

    @property
    def is_full(self) -> bool:
        return self.is_out_of_space or self.is_out_of_inodes

    @property
    def is_low_on_space(self) -> bool:
        return self.free_bytes < _LOW_SPACE_FACTOR * self.reserve_mb * 2**20

    @property
    def is_low_on_inodes(self) -> bool:
        threshold = _LOW_SPACE_FACTOR * self.reserved_inodes
        return self.free_inodes is not None and self.free_inodes < threshold


@dataclass(frozen=True)
class DataDirectory:
    """Methods take and return file names relative to `root`, as the database stores them."""

    root: Path

    @property
    def incoming(self) -> Path:
        """The directory of files that are still being written."""
        return self.root / "incoming"

    @property
    def bundles(self) -> Path:
        return self.root / "bundles"

    @property
    def database(self) -> Path:
        return self.root / "maculink.db"

    def create(self) -> None:
        """Create the directory and its subdirectories, accessible to their owner only."""
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        mode = self.root.stat().st_mode
        if mode & stat.S_ISVTX:  # making /tmp private would break the system
            raise MaculinkError(
                f"data_dir={self.root} is a shared directory (sticky bit set). "
                "Use a dedicated directory."
            )
        if mode & 0o077:
            self.root.chmod(0o700)
        for name in ("incoming", "bundles", "spool", "reports"):
            (self.root / name).mkdir(mode=0o700, exist_ok=True)

    def has_images(self) -> bool:
        return any(self.root.glob("spool/*/*"))

    def require_spool(self) -> None:
        """Raise `OSError` if `spool/` is unreachable, as when a network mount is down."""
        (self.root / "spool").stat()

    def get_free_bytes(self) -> int:
        return shutil.disk_usage(self.root).free

    def get_disk_status(self, reserve_mb: int) -> DiskStatus:
        """Raises `OSError` if the directory is unreachable."""
        usage = os.statvfs(self.root)
        free_inodes = usage.f_favail if usage.f_files else None  # btrfs reports 0 of 0
        return DiskStatus(self.get_free_bytes(), free_inodes, reserve_mb)

    def get_path(self, name: str) -> Path:
        return self.root / name

    def move_into_storage(self, subdirectory: StorageSubdirectory, file: Path) -> str:
        """Move an fsynced file from `incoming` to `subdirectory`, durably. Return its name."""
        name = self.rename_into_storage(subdirectory, file)
        fsync_path(self.get_path(name).parent)
        return name

    def rename_into_storage(self, subdirectory: StorageSubdirectory, file: Path) -> str:
        """Like `move_into_storage`, but the caller must fsync the file and its new directory."""
        name = self._generate_file_name(subdirectory)
        file.rename(self.get_path(name))
        return name

    def write_file(self, subdirectory: StorageSubdirectory, content: bytes) -> str:
        """Write a new file, durably. Return its name."""
        file = self.incoming / uuid.uuid4().hex
        try:
            file.write_bytes(content)
            fsync_path(file)
            return self.move_into_storage(subdirectory, file)
        finally:
            file.unlink(missing_ok=True)

    def write_files(
        self, subdirectory: StorageSubdirectory, contents: Iterable[bytes]
    ) -> list[str]:
        """Write all the files or none, so that retries on a full disk leave no partial set."""
        names: list[str] = []
        with ExitStack() as rollback:
            for content in contents:
                names.append(self.write_file(subdirectory, content))
                rollback.callback(self.delete_file, names[-1])
            rollback.pop_all()
        return names

    def delete_file(self, name: str) -> None:
        self.get_path(name).unlink(missing_ok=True)

    def _generate_file_name(self, subdirectory: StorageSubdirectory) -> str:
        token = uuid.uuid4().hex
        directory = self.root / subdirectory / token[:2]
        if not directory.is_dir():
            directory.mkdir(mode=0o700, exist_ok=True)
            fsync_path(directory.parent)
        return f"{subdirectory}/{token[:2]}/{token}.dcm"


def fsync_path(path: Path) -> None:
    """Flush a file's contents, or a directory's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_writable(directory: Path) -> None:
    """Raise `OSError` unless a file can be created in `directory`."""
    tempfile.TemporaryFile(dir=directory).close()
