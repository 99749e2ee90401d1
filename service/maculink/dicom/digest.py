"""The content digest that identifies a resent instance and detects a damaged file."""

import hashlib
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from pydicom.filereader import data_element_generator

_PREAMBLE_BYTES = 132
_MAX_FILE_META_BYTES = 4096
_FILE_META_GROUP = 0x0002


def compute_dataset_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 of a Part 10 file's data set. Raises OSError.

    The file meta information is excluded, because it differs between transfers of one instance.
    """
    with path.open("rb", buffering=0) as file:
        file.seek(_find_dataset_offset(file))
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_file_intact(path: Path, digest: str) -> bool:
    """Return whether the file is readable and its data set has `digest`."""
    try:
        return compute_dataset_digest(path) == digest
    except OSError:
        return False


def _find_dataset_offset(file: BinaryIO) -> int:
    prefix = BytesIO(file.read(_MAX_FILE_META_BYTES))
    if not prefix.read(_PREAMBLE_BYTES).endswith(b"DICM"):  # dicomweb-client may write no preamble
        prefix.seek(0)
    with suppress(Exception):  # with malformed meta information, the whole file is hashed
        for _ in data_element_generator(
            prefix, False, True, lambda tag, *_: tag >> 16 != _FILE_META_GROUP
        ):
            pass
        return prefix.tell()
    return 0
