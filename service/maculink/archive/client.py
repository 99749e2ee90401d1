"""An association with the archive, for C-FIND and for C-GET or C-MOVE."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from pydicom import Dataset, uid
from pynetdicom import build_context
from pynetdicom.association import Association
from pynetdicom.presentation import PresentationContext

from maculink.archive.inventory import list_stored_uids
from maculink.archive.query import FindResult, send_find
from maculink.config.settings import ArchiveSettings
from maculink.dicom.transfer_syntaxes import TRANSFER_SYNTAXES
from maculink.intake.pending_retrievals import register_retrieval
from maculink.intake.spool import GRADABLE_CLASSES, InstanceOrigin, SpoolWriter
from maculink.intake.store_scp import StoreScpProvider
from maculink.intake.transfer import Transfer
from maculink.network.associations import (
    RemoteEntity,
    get_response_status,
    is_class_accepted,
    open_association,
)
from maculink.network.service_classes import STUDY_ROOT_FIND, STUDY_ROOT_GET, STUDY_ROOT_MOVE
from maculink.network.status import DimseStatus, format_status
from maculink.site import Site
from maculink_models.errors import MaculinkError

MOVE_TIMEOUT_FACTOR = 10
"""A C-MOVE fails after this many timeouts with no response and no new instance of its study.

Pending responses are optional, and the instances arrive on another association.
"""
_COMPANION_CLASSES = (
    uid.ComprehensiveSRStorage,
    uid.EncapsulatedPDFStorage,
    uid.RawDataStorage,
    uid.UID("1.3.6.1.4.1.33437.11.10.240.10"),  # Heidelberg's private class
)
"""Not graded, but common in a request for a whole series or study."""


class RetrievalUnavailableError(MaculinkError):
    """No study can be retrieved until the cause is corrected."""


@dataclass(frozen=True)
class RetrieveFailure:
    message: str
    failed_uids: frozenset[str] = frozenset()
    """The Failed SOP Instance UID List, which an archive may omit."""
    is_refused_locally: bool = False


@dataclass(frozen=True)
class ArchiveClient:
    site: Site
    archive: ArchiveSettings
    association: Association

    @property
    def _remote(self) -> RemoteEntity:
        return RemoteEntity.from_settings(self.archive)

    @property
    def _provider(self) -> StoreScpProvider:
        assert isinstance(self.association.dimse, StoreScpProvider)
        return self.association.dimse

    def find_matches(self, identifier: Dataset) -> FindResult:
        return send_find(self.association, self._remote, identifier)

    def retrieve_instances(self, identifier: Dataset) -> RetrieveFailure | None:
        """Run one C-GET or C-MOVE. Return None if every sub-operation succeeded.

        Raises PeerError if the association ends, or RetrievalUnavailableError.
        """
        remote, ae_title = self._remote, self.site.config.listener.ae_title
        self._provider.last_rejection = None
        if self.archive.retrieve == "get":
            *_, (response, result) = self.association.send_c_get(identifier, STUDY_ROOT_GET)
            status_code = get_response_status(response, remote)
        else:
            with self._expect_instances(identifier.StudyInstanceUID):
                responses = self.association.send_c_move(identifier, ae_title, STUDY_ROOT_MOVE)
                *_, (response, result) = responses
                status_code = get_response_status(response, remote)
        if rejection := self._provider.last_rejection:
            if rejection.status is DimseStatus.OUT_OF_RESOURCES:
                raise RetrievalUnavailableError(
                    f"Cannot store what the archive sends: {rejection}."
                )
            return RetrieveFailure(
                f"An instance was refused: {rejection}.", is_refused_locally=True
            )
        if status_code == DimseStatus.MOVE_DESTINATION_UNKNOWN:
            raise RetrievalUnavailableError(
                f"{remote} does not know {ae_title} as a C-MOVE destination. Add it there."
            )
        if status_code == DimseStatus.SUCCESS and not response.get("NumberOfFailedSuboperations"):
            return None
        message = f"{remote} did not send every instance ({format_status(status_code)})."
        if self.archive.retrieve == "move":
            message += f" It must know {ae_title}, and reach a running `maculink serve`."
        return RetrieveFailure(message, _read_failed_uids(result))

    @contextmanager
    def _expect_instances(self, study_uid: str) -> Iterator[None]:
        provider, default_callback = self._provider, self._provider.should_extend_timeout
        provider.should_extend_timeout = _create_progress_check(self.site, study_uid)
        try:
            with register_retrieval(self.site, study_uid):
                yield
        finally:
            provider.should_extend_timeout = default_callback


@contextmanager
def open_archive(
    site: Site, archive: ArchiveSettings, storage_classes: Sequence[str] | None = None
) -> Iterator[ArchiveClient]:
    """Yield a client. `storage_classes`, up to 126, replace those that C-GET normally accepts.

    Raises PeerError, or RetrievalUnavailableError if the archive lacks a required service.
    """
    remote, is_get = RemoteEntity.from_settings(archive), archive.retrieve == "get"
    retrieve_class = STUDY_ROOT_GET if is_get else STUDY_ROOT_MOVE
    storage_contexts = list(_iter_storage_contexts(storage_classes)) if is_get else []
    origin = InstanceOrigin(archive.secondary_capture, is_retrieved=True)
    transfer = Transfer(site)  # records refused instances only

    def create_writer(move_originator: str) -> SpoolWriter:
        return SpoolWriter(site, transfer, archive.ae_title, lambda header: origin)

    try:
        with open_association(
            site.config.listener.ae_title,
            remote,
            [build_context(STUDY_ROOT_FIND), build_context(retrieve_class), *storage_contexts],
            scp_role_classes=sorted({str(context.abstract_syntax) for context in storage_contexts}),
            dimse_factory=lambda association: StoreScpProvider(association, create_writer),
        ) as association:
            if not is_class_accepted(association, STUDY_ROOT_FIND):
                raise RetrievalUnavailableError(
                    f"{remote} does not offer Study Root C-FIND. Allow it there."
                )
            if not is_class_accepted(association, retrieve_class):
                raise RetrievalUnavailableError(
                    f"{remote} does not offer C-{archive.retrieve.upper()}. "
                    f'Allow it there, or set archive.retrieve = "{"move" if is_get else "get"}".'
                )
            yield ArchiveClient(site, archive, association)
    finally:
        transfer.close(is_complete=True)


def _iter_storage_contexts(storage_classes: Sequence[str] | None) -> Iterator[PresentationContext]:
    if storage_classes is not None:
        yield from (build_context(sop_class) for sop_class in storage_classes)
        return
    # One context per syntax lets the archive send an image without transcoding it.
    for sop_class in GRADABLE_CLASSES:
        yield from (build_context(sop_class, syntax) for syntax in TRANSFER_SYNTAXES)
    for sop_class in _COMPANION_CLASSES:
        yield build_context(sop_class, uid.ExplicitVRLittleEndian)
        yield build_context(sop_class, uid.ImplicitVRLittleEndian)


def _create_progress_check(site: Site, study_uid: str) -> Callable[[], bool]:
    """Return a callback that says after each timeout whether to keep waiting for the C-MOVE."""
    stored_count, timeout_count = len(list_stored_uids(site, study_uid)), 0

    def should_extend_timeout() -> bool:
        nonlocal stored_count, timeout_count
        previous_count, stored_count = stored_count, len(list_stored_uids(site, study_uid))
        timeout_count = timeout_count + 1 if stored_count == previous_count else 0
        return timeout_count < MOVE_TIMEOUT_FACTOR

    return should_extend_timeout


def _read_failed_uids(result: Dataset | None) -> frozenset[str]:
    uids = (result and result.get("FailedSOPInstanceUIDList")) or ()
    return frozenset([uids] if isinstance(uids, str) else map(str, uids))
