"""The data sets of the Storage Commitment Push Model (PS3.4 J.3), for both roles."""

from collections.abc import Iterable

from pydicom import Dataset

REQUEST_ACTION_TYPE = 1
ALL_COMMITTED_EVENT_TYPE = 1
FAILURES_EXIST_EVENT_TYPE = 2

SopReferences = tuple[tuple[str, str], ...]
"""(SOP Class UID, SOP Instance UID) pairs."""


def build_commitment_dataset(
    transaction_uid: str, instances: Iterable[tuple[str, str, int | None]]
) -> Dataset:
    """Build the data set of an N-ACTION request or an N-EVENT-REPORT.

    `instances` are (SOP Class UID, SOP Instance UID, Failure Reason). Those whose reason is None
    go in the Referenced SOP Sequence, and the others in the Failed SOP Sequence.
    """
    dataset = Dataset()
    dataset.TransactionUID = transaction_uid
    for sop_class_uid, sop_instance_uid, failure_reason in instances:
        item = Dataset()
        item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = sop_class_uid, sop_instance_uid
        keyword = "ReferencedSOPSequence"
        if failure_reason is not None:
            item.FailureReason, keyword = int(failure_reason), "FailedSOPSequence"
        dataset.setdefault(keyword, []).value.append(item)
    return dataset


def read_references(dataset: Dataset, sequence_keyword: str) -> SopReferences:
    return tuple(
        (str(item.get("ReferencedSOPClassUID", "")), str(item.get("ReferencedSOPInstanceUID", "")))
        for item in dataset.get(sequence_keyword) or ()
    )


def read_failed_uids(event_type: int | None, event_information: Dataset) -> list[str] | None:
    """Return the SOP Instance UIDs that an N-EVENT-REPORT lists as not committed.

    Returns None for an invalid report, which announces failures and lists none.
    """
    failed_uids = [uid for _, uid in read_references(event_information, "FailedSOPSequence")]
    return failed_uids if failed_uids or event_type == ALL_COMMITTED_EVENT_TYPE else None
