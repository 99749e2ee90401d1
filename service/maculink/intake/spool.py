"""Stores a received instance: synced to disk, then committed, and only then acknowledged."""

import errno
import logging
import os
import traceback
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from maculink.data_directory import fsync_path
from maculink.db.engine import DatabaseUnavailableError
from maculink.dicom import limits
from maculink.dicom.digest import compute_dataset_digest
from maculink.dicom.header import extract_header, read_header
from maculink.dicom.parser import DicomFile, parse_leading_elements
from maculink.dicom.sop_classes import IMAGE_CLASSES, SECONDARY_CAPTURE_CLASSES, is_decoded_class
from maculink.domain.identity import InstanceHeader
from maculink.intake.transfer import Transfer
from maculink.network.status import DimseStatus
from maculink.site import Site
from maculink.studies.ingest import ReceivedInstance, ingest_instance
from maculink_models.errors import MaculinkError
from maculink_models.images.errors import ImageTooLargeError, UnreadableImageError

log = logging.getLogger(__name__)

GRADABLE_CLASSES = (*IMAGE_CLASSES, *SECONDARY_CAPTURE_CLASSES)
"""A Secondary Capture from any sender can be a converted OCT scan."""

_FREE_SPACE_CHECK_BYTES = 16 << 20
_PREFIX_BYTES = 256 << 10
"""How much of an instance is kept in memory, to identify it if it cannot be stored."""
_SOP_CLASS_UID_TAG = 0x00080016
_MAX_ERROR_COMMENT_LENGTH = 64

_io_pool = ThreadPoolExecutor(16, "spool")


class StoreRejectedError(MaculinkError):
    """The message goes to the sender and to the log, so it contains no attribute value."""

    def __init__(self, status: DimseStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status

    @property
    def comment(self) -> str:
        """The message as an Error Comment (0000,0902)."""
        return str(self).removeprefix("the ")[:_MAX_ERROR_COMMENT_LENGTH]


@dataclass(frozen=True)
class InstanceOrigin:
    secondary_capture: bool = False
    """Whether its Secondary Captures are graded as photographs."""
    is_retrieved: bool = False
    """Requested from the archive, not sent by a device."""


OriginResolver = Callable[[InstanceHeader], InstanceOrigin]
"""Raises StoreRejectedError if the sender may not send the instance."""


class SpoolWriter:
    """Streams one Part 10 file to the spool. End it with `finish` or `abort`.

    A failure deletes the temporary file, counts against the instance's study and sets `rejection`.
    Later data is discarded.
    """

    def __init__(
        self, site: Site, transfer: Transfer, sender_name: str, resolve_origin: OriginResolver
    ) -> None:
        self._site, self._transfer = site, transfer
        self._sender_name, self._resolve_origin = sender_name, resolve_origin
        self._path = site.data_directory.incoming / uuid.uuid4().hex
        self._descriptor: int | None = None
        self._size_bytes = 0
        self._prefix = bytearray()
        self._is_failure_recorded = False
        self.header: InstanceHeader | None = None
        """Set by `finish` if it can be read, even for a rejected instance."""
        self.rejection: StoreRejectedError | None = None
        with self._reject_on_error():
            self._require_free_space()
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)

    def write(self, data: bytes | memoryview) -> None:
        self._prefix += data[: _PREFIX_BYTES - len(self._prefix)]
        if self._descriptor is not None:
            with self._reject_on_error():
                self._write_to_file(self._descriptor, data)
        if self.rejection and len(self._prefix) == _PREFIX_BYTES:
            self._record_failure(self.rejection)  # the rest can take longer than the report

    def finish(self, study_instance_uid: str | None = None) -> None:
        """Store the instance. If `rejection` is then None, the sender may be sent Success.

        If `study_instance_uid` is given, an instance of another study is rejected.
        """
        if not self.rejection:
            with self._reject_on_error():
                self._store_instance(study_instance_uid)
                self._delete_temporary_file()
        if self.rejection:
            self._record_failure(self.rejection)

    def abort(self) -> None:
        """Discard an instance whose data set did not arrive in full."""
        self._delete_temporary_file()
        reason = "the connection ended during its transfer"
        self._record_failure(
            self.rejection or StoreRejectedError(DimseStatus.CANNOT_UNDERSTAND, reason)
        )

    def _write_to_file(self, descriptor: int, data: bytes | memoryview) -> None:
        check_count = self._size_bytes // _FREE_SPACE_CHECK_BYTES
        self._size_bytes += len(data)
        limits.check_file_size(self._size_bytes)
        if self._size_bytes // _FREE_SPACE_CHECK_BYTES > check_count:
            self._require_free_space()
        while data:
            data = data[os.write(descriptor, data) :]

    def _store_instance(self, study_instance_uid: str | None) -> None:
        directory = self._site.data_directory
        name = directory.rename_into_storage("spool", self._path)
        path = self._path = directory.get_path(name)
        # These release the GIL, so they overlap each other and the parsing of the header.
        fsync_futures = [_io_pool.submit(fsync_path, target) for target in (path, path.parent)]
        digest_future = _io_pool.submit(compute_dataset_digest, path)
        file = limits.parse_up_to_dimensions(path)
        header = self.header = self._read_header(file)
        if header is None:
            return
        if study_instance_uid not in (None, header.study.study_instance_uid):
            raise StoreRejectedError(
                DimseStatus.DATASET_MISMATCH, "the instance belongs to another study"
            )
        origin = self._resolve_origin(header)
        if header.is_own_result:
            return
        if is_decoded_class(header.sop_class_uid, origin.secondary_capture):
            limits.check_parsed_limits(file)
        if not origin.is_retrieved:  # a retrieval is tracked by the process that requests it
            self._transfer.add_series(header.study.study_instance_uid, header.series_instance_uid)
        for future in fsync_futures:
            future.result()
        instance = ReceivedInstance(
            header,
            name,
            digest_future.result(),
            self._size_bytes,
            self._sender_name,
            origin.secondary_capture,
            origin.is_retrieved,
        )
        self._close_file()  # ingest now owns it, and keeps it if a commit's outcome is unknown
        ingest_instance(self._site, instance)

    def _read_header(self, file: DicomFile) -> InstanceHeader | None:
        """Return None for an ungraded object that belongs to no study, such as a colour palette."""
        try:
            # `read_header` tolerates more than the parse for the limits, such as deep nesting.
            return read_header(self._path) if file.error else extract_header(file)
        except UnreadableImageError:
            if _is_possibly_gradable(self._path):
                raise
            log.info("Dropped an object with no study from %r.", self._sender_name)
            return None

    def _record_failure(self, rejection: StoreRejectedError) -> None:
        """Count a lost image against its study, or against the transfer if it is unidentifiable."""
        if self._is_failure_recorded:
            return
        self._is_failure_recorded = True
        try:
            header = self.header = self.header or self._read_prefix_header()
            if header and header.sop_class_uid in GRADABLE_CLASSES and not header.is_own_result:
                is_retrieved = self._resolve_origin(header).is_retrieved
                self._transfer.add_refusal(header, str(rejection), is_retrieved)
        except StoreRejectedError:
            pass  # an unauthorised sender changes no study
        except Exception as error:
            if not isinstance(error, UnreadableImageError | DatabaseUnavailableError):
                _log_internal_error(error)
            self._transfer.mark_incomplete()

    def _read_prefix_header(self) -> InstanceHeader | None:
        prefix = bytes(self._prefix)
        return read_header(prefix) if _is_possibly_gradable(prefix) else None

    def _require_free_space(self) -> None:
        if not self._site.has_free_space():
            raise StoreRejectedError(
                DimseStatus.OUT_OF_RESOURCES, "the disk is down to its free-space reserve"
            )

    def _delete_temporary_file(self) -> None:
        if self._descriptor is not None:
            self._close_file()
            self._path.unlink(missing_ok=True)

    def _close_file(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        assert descriptor is not None
        os.close(descriptor)

    @contextmanager
    def _reject_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.rejection = _convert_to_rejection(error)
            log.warning("Refused an instance from %r: %s.", self._sender_name, self.rejection)
            self._delete_temporary_file()


def _is_possibly_gradable(source: Path | bytes) -> bool:
    sop_class_uid = parse_leading_elements(source, _SOP_CLASS_UID_TAG).sop_class_uid
    return not sop_class_uid or sop_class_uid in GRADABLE_CLASSES


def _convert_to_rejection(error: Exception) -> StoreRejectedError:
    """Return a new error: a traceback would keep the instance's buffers alive."""
    match error:
        case StoreRejectedError():
            return StoreRejectedError(error.status, str(error))
        case ImageTooLargeError():
            return StoreRejectedError(DimseStatus.LIMIT_EXCEEDED, str(error))
        case UnreadableImageError():
            return StoreRejectedError(DimseStatus.CANNOT_UNDERSTAND, str(error))
        case DatabaseUnavailableError():
            log.error("%s", error)
            reason = "the database is unavailable"
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            reason = "the disk is full"
        case OSError():
            reason = f"cannot write to disk ({error.strerror})"
        case _:
            _log_internal_error(error)
            return StoreRejectedError(
                DimseStatus.PROCESSING_FAILURE, "an internal error; see Maculink's log"
            )
    return StoreRejectedError(DimseStatus.OUT_OF_RESOURCES, reason)


def _log_internal_error(error: Exception) -> None:
    """Log the type and the traceback only, since the message could quote patient data."""
    log.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
