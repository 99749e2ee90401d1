"""Storage Commitment (PS3.4 J) on the listener: as SCP for devices, and as SCU of a PACS."""

import logging
import threading
from dataclasses import dataclass
from io import BytesIO
from itertools import batched

from pydicom import Dataset
from pynetdicom import build_context, evt
from pynetdicom.association import Association
from pynetdicom.dimse_messages import N_ACTION_RSP
from pynetdicom.dimse_primitives import N_EVENT_REPORT
from pynetdicom.dsutils import encode
from pynetdicom.presentation import PresentationContext
from sqlalchemy import select

from maculink.config.settings import ClientTls
from maculink.db.engine import DatabaseUnavailableError
from maculink.db.models.studies import Instance
from maculink.dicom.digest import is_file_intact
from maculink.intake.access_control import CallingEntity
from maculink.network.associations import PeerError, RemoteEntity, open_association
from maculink.network.commitment_messages import (
    ALL_COMMITTED_EVENT_TYPE,
    FAILURES_EXIST_EVENT_TYPE,
    REQUEST_ACTION_TYPE,
    SopReferences,
    build_commitment_dataset,
    read_failed_uids,
    read_references,
)
from maculink.network.service_classes import STORAGE_COMMITMENT, STORAGE_COMMITMENT_INSTANCE
from maculink.network.status import DimseStatus
from maculink.outbox.attempts import record_commitment
from maculink.site import Site
from maculink_models.errors import MaculinkError

log = logging.getLogger(__name__)

RELEASE_SECONDS = 1.0
"""A device that expects the result on a new association releases the first within this time."""
RETRY_DELAYS_SECONDS = (1, 5, 15, 60, *[300] * 12)
_MAX_PENDING_REQUESTS = 256
_UIDS_PER_QUERY = 500


@dataclass(frozen=True)
class _CommitmentRequest:
    caller: CallingEntity
    transaction_uid: str
    references: SopReferences


class StorageCommitmentScp:
    """Pending requests are held in memory only. After a restart, the device repeats them."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._stop_event = threading.Event()
        self._reporting_threads: set[threading.Thread] = set()

    def bind_handlers(self, association: Association, caller: CallingEntity) -> None:
        accepted_requests: list[_CommitmentRequest] = []
        report_lock = threading.Lock()  # only one report may be outstanding on an association

        def on_action(event: evt.Event) -> tuple[int, None]:
            request = self._parse_request(event, caller)
            if isinstance(request, DimseStatus):
                return int(request), None
            accepted_requests.append(request)
            return int(DimseStatus.SUCCESS), None

        def on_message_sent(event: evt.Event) -> None:
            # The N-EVENT-REPORT must follow the N-ACTION response.
            if isinstance(event.message, N_ACTION_RSP) and accepted_requests:
                thread = threading.Thread(
                    target=self._report_result,
                    args=[association, report_lock, accepted_requests.pop()],
                    daemon=True,
                )
                self._reporting_threads.add(thread)
                thread.start()

        def on_event_report(event: evt.Event) -> tuple[int, None]:
            return int(self._record_pacs_result(event, caller)), None

        association.bind(evt.EVT_N_ACTION, on_action)
        association.bind(evt.EVT_DIMSE_SENT, on_message_sent)
        association.bind(evt.EVT_N_EVENT_REPORT, on_event_report)

    def stop(self) -> None:
        self._stop_event.set()

    def _parse_request(
        self, event: evt.Event, caller: CallingEntity
    ) -> _CommitmentRequest | DimseStatus:
        """Return the request of an N-ACTION, or the status that rejects it."""
        if not caller.sender:
            return DimseStatus.NOT_AUTHORIZED
        if event.action_type != REQUEST_ACTION_TYPE:
            return DimseStatus.NO_SUCH_ACTION
        if len(self._reporting_threads) >= _MAX_PENDING_REQUESTS:
            return DimseStatus.RESOURCE_LIMITATION
        dataset = event.action_information
        references = read_references(dataset, "ReferencedSOPSequence")
        if not (references and dataset.get("TransactionUID")):
            return DimseStatus.INVALID_ARGUMENT
        return _CommitmentRequest(caller, str(dataset.TransactionUID), references)

    def _record_pacs_result(self, event: evt.Event, caller: CallingEntity) -> DimseStatus:
        if not caller.is_commitment_provider:
            return DimseStatus.NOT_AUTHORIZED
        dataset = event.event_information
        if (failed_uids := read_failed_uids(event.event_type, dataset)) is None:
            return DimseStatus.INVALID_ARGUMENT
        try:
            record_commitment(self._site, str(dataset.get("TransactionUID", "")), failed_uids)
        except DatabaseUnavailableError as error:
            log.error("%s", error)
            return DimseStatus.PROCESSING_FAILURE
        return DimseStatus.SUCCESS

    def _report_result(
        self, association: Association, report_lock: threading.Lock, request: _CommitmentRequest
    ) -> None:
        try:
            caller = request.caller
            port = caller.sender.port if caller.sender else None
            association.dul.join(RELEASE_SECONDS if port else 0)
            with report_lock:
                if association.is_established and _send_event_report(
                    association, _build_result(self._site, request)
                ):
                    return
            if not port:
                log.warning(
                    "%s released the association before its Storage Commitment result. "
                    "Set its port in [[senders]], so that the result can use a new association.",
                    caller,
                )
            elif not self._report_on_new_association(request, port):
                log.error("Stopped retrying a Storage Commitment result for %s.", caller)
        finally:
            self._reporting_threads.discard(threading.current_thread())

    def _report_on_new_association(self, request: _CommitmentRequest, port: int) -> bool:
        listener, caller = self._site.config.listener, request.caller
        client_tls = None
        if tls := listener.tls:
            client_tls = ClientTls(ca=tls.client_ca, certificate=tls.certificate, key=tls.key)
        remote = RemoteEntity(str(caller.address), port, caller.ae_title, client_tls)
        contexts = [build_context(STORAGE_COMMITMENT)]
        for delay_seconds in (0, *RETRY_DELAYS_SECONDS):
            if self._stop_event.wait(delay_seconds):
                break
            try:
                with open_association(
                    listener.ae_title, remote, contexts, scp_role_classes=[STORAGE_COMMITMENT]
                ) as association:
                    if _send_event_report(association, _build_result(self._site, request)):
                        return True
                    raise PeerError(f"{remote} did not accept the N-EVENT-REPORT.")
            except MaculinkError as error:
                log.warning("A Storage Commitment result is still undelivered: %s", error)
        return False


def _send_event_report(association: Association, result: Dataset) -> bool:
    """Return whether the peer accepted it.

    `Association.send_n_event_report` would pause the reactor, and so the device's other requests.
    """
    context = next(
        context
        for context in association.accepted_contexts
        if context.abstract_syntax == STORAGE_COMMITMENT
    )
    association.dimse.send_msg(_build_event_report(result, context), context.context_id or 0)
    _, response = association.dimse.get_msg(block=True)
    return response is not None and response.Status == DimseStatus.SUCCESS


def _build_event_report(result: Dataset, context: PresentationContext) -> N_EVENT_REPORT:
    syntax = context.transfer_syntax[0]
    report = N_EVENT_REPORT()
    report.MessageID = threading.get_native_id() & 0xFFFF
    report.AffectedSOPClassUID = STORAGE_COMMITMENT
    report.AffectedSOPInstanceUID = STORAGE_COMMITMENT_INSTANCE
    report.EventTypeID = (
        FAILURES_EXIST_EVENT_TYPE if "FailedSOPSequence" in result else ALL_COMMITTED_EVENT_TYPE
    )
    encoded = encode(result, syntax.is_implicit_VR, syntax.is_little_endian, syntax.is_deflated)
    report.EventInformation = BytesIO(encoded or b"")
    return report


def _build_result(site: Site, request: _CommitmentRequest) -> Dataset:
    try:
        stored = _find_stored_references(site, [uid for _, uid in request.references])
        missing_reason = DimseStatus.NO_SUCH_INSTANCE
    except DatabaseUnavailableError as error:
        log.error("%s", error)
        stored, missing_reason = set(), DimseStatus.PROCESSING_FAILURE
    stored_uids = {uid for _, uid in stored}

    def get_failure_reason(reference: tuple[str, str]) -> DimseStatus | None:
        if reference in stored:
            return None
        is_conflict = reference[1] in stored_uids
        return DimseStatus.CLASS_INSTANCE_CONFLICT if is_conflict else missing_reason

    return build_commitment_dataset(
        request.transaction_uid,
        ((*reference, get_failure_reason(reference)) for reference in request.references),
    )


def _find_stored_references(site: Site, uids: list[str]) -> set[tuple[str, str]]:
    """Return the (class, instance) UIDs whose latest file is on disk and matches its digest.

    A withdrawn study's instances count: a failure would make the device send them again.
    """
    latest_instances: dict[tuple[str, str], Instance] = {}
    with site.read() as session:
        for batch in batched(uids, _UIDS_PER_QUERY, strict=False):
            query = select(Instance).where(Instance.sop_instance_uid.in_(batch))
            for instance in session.scalars(query.order_by(Instance.id)):
                latest_instances[instance.sop_class_uid, instance.sop_instance_uid] = instance
    return {
        reference
        for reference, instance in latest_instances.items()
        if instance.file
        and is_file_intact(site.data_directory.get_path(instance.file), instance.digest)
    }
