"""Storing a report one object at a time, for C-STORE and STOW-RS, which share status codes."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

from pydicom import Dataset, dcmread, uid
from pydicom.errors import InvalidDicomError

from maculink.delivery.base import (
    DeliveryClient,
    DestinationUnavailableError,
    PermanentDeliveryError,
    TransientDeliveryError,
    UnsupportedClassError,
)
from maculink.network.commitment_messages import SopReferences
from maculink.network.status import DimseStatus, format_status, is_out_of_resources, is_warning
from maculink.reports.secondary_capture import split_into_single_frames

OPTIONAL_CLASSES = {"pdf": uid.EncapsulatedPDFStorage, "segmentation": uid.SegmentationStorage}
"""By report file role. A report counts as delivered even where these classes are not accepted."""

_UNSUPPORTED_CLASS_STATUSES = (
    DimseStatus.SOP_CLASS_UNSUPPORTED,
    DimseStatus.DATASET_MISMATCH,
    DimseStatus.TRANSFER_SYNTAX_UNSUPPORTED,
)
_FAILURE_MEANINGS: dict[int, str] = {
    DimseStatus.SOP_CLASS_UNSUPPORTED: "class not supported",
    DimseStatus.TRANSFER_SYNTAX_UNSUPPORTED: "transfer syntax not supported",
}
_FAILURE_MEANINGS_BY_FIRST_DIGIT = {0xA: "does not match its class", 0xC: "cannot understand"}


def raise_for_status(status_code: int, operation_name: str) -> None:
    """Raise the DeliveryError for a DIMSE status, unless it is a success or a warning."""
    if status_code != DimseStatus.SUCCESS and not is_warning(status_code):
        raise_for_failure(status_code, operation_name)


def raise_for_failure(status_code: int, operation_name: str) -> None:
    """Raise the DeliveryError for a failure status, unless it reports a duplicate instance."""
    # A UID of Maculink's always names the same bytes, so a duplicate is an earlier attempt's copy.
    if status_code == DimseStatus.DUPLICATE_INSTANCE:
        return
    status = format_status(status_code)
    if is_out_of_resources(status_code):
        raise TransientDeliveryError(f"The destination is out of resources ({status}).")
    if status_code == DimseStatus.PROCESSING_FAILURE:
        raise TransientDeliveryError(
            f"The destination failed to process {operation_name} ({status})."
        )
    if status_code == DimseStatus.NOT_AUTHORIZED:
        raise DestinationUnavailableError(
            f"The destination has not authorised Maculink ({status})."
        )
    meaning = _FAILURE_MEANINGS.get(status_code) or _FAILURE_MEANINGS_BY_FIRST_DIGIT.get(
        status_code >> 12, "failure"
    )
    is_unsupported = status_code in _UNSUPPORTED_CLASS_STATUSES
    error_type = UnsupportedClassError if is_unsupported else PermanentDeliveryError
    raise error_type(f"The destination refused {operation_name} ({status}: {meaning}).")


class DicomDeliveryClient(DeliveryClient):
    @abstractmethod
    def _store_dataset(self, dataset: Dataset) -> None: ...

    def send_report(self, files: Sequence[Path]) -> SopReferences:
        """A refused object does not stop the others: the images carry the result without the SR."""
        stored: list[Dataset] = []
        error_messages: list[str] = []
        optional_error_messages: list[str] = []
        for file in files:
            dataset = None
            try:
                dataset = _read_dataset(file)
                stored += self._store_or_split(dataset)
            except PermanentDeliveryError as error:
                is_optional = dataset and dataset.SOPClassUID in OPTIONAL_CLASSES.values()
                if is_optional and isinstance(error, UnsupportedClassError):
                    optional_error_messages.append(str(error))
                else:
                    error_messages.append(str(error))
        if not stored:  # a destination that has none of the report has not been delivered to
            error_messages += optional_error_messages
        if error_messages:
            if stored:
                error_messages.append("The rest of the report is stored.")
            error_messages.append("Correct the cause, then run `maculink retry`.")
            raise PermanentDeliveryError(" ".join(dict.fromkeys(error_messages)))
        return tuple((str(dataset.SOPClassUID), str(dataset.SOPInstanceUID)) for dataset in stored)

    def _store_or_split(self, dataset: Dataset) -> list[Dataset]:
        """Store `dataset`, or its single frames if it is a refused multi-frame capture."""
        try:
            self._store_dataset(dataset)
        except PermanentDeliveryError:
            frames = split_into_single_frames(dataset)
            if frames[0] is dataset:
                raise
            for frame in frames:
                self._store_dataset(frame)
            return frames
        return [dataset]


def _read_dataset(file: Path) -> Dataset:
    try:
        return dcmread(file)
    except FileNotFoundError, InvalidDicomError:
        raise PermanentDeliveryError(f"The report's file {file} is missing or damaged.") from None
    except OSError as error:
        raise TransientDeliveryError(f"Cannot read {file}: {error.strerror}.") from None
