"""Sending reports by C-STORE, and requesting Storage Commitment for them."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

from pydicom import Dataset, uid
from pynetdicom import build_context, evt
from pynetdicom.association import Association

from maculink.config.settings import Destination
from maculink.delivery.base import (
    DestinationUnavailableError,
    TransientDeliveryError,
    UnsupportedClassError,
    translate_errors,
)
from maculink.delivery.dicom_client import OPTIONAL_CLASSES, DicomDeliveryClient, raise_for_status
from maculink.network.associations import (
    RemoteEntity,
    get_response_status,
    is_class_accepted,
    open_association,
)
from maculink.network.commitment_messages import (
    REQUEST_ACTION_TYPE,
    SopReferences,
    build_commitment_dataset,
    read_failed_uids,
)
from maculink.network.service_classes import (
    STORAGE_COMMITMENT,
    STORAGE_COMMITMENT_INSTANCE,
    VERIFICATION,
)
from maculink.network.status import DimseStatus

_CLASSES_BY_ROLE = {
    "sr": uid.ComprehensiveSRStorage,
    "summary": uid.SecondaryCaptureImageStorage,
    "heatmap": uid.SecondaryCaptureImageStorage,
    **OPTIONAL_CLASSES,
}
_MULTI_FRAME_CLASS = uid.MultiFrameTrueColorSecondaryCaptureImageStorage
# Each is proposed in its own context. Offered both in one context, many peers choose Implicit VR.
_TRANSFER_SYNTAXES = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)
_POLL_SECONDS = 0.02


class StoreScuClient(DicomDeliveryClient):
    """Sends consecutive reports on one association."""

    def __init__(self, destination: Destination, calling_ae_title: str) -> None:
        self.destination = destination
        self._remote = RemoteEntity.from_settings(destination)
        self._calling_ae_title = calling_ae_title
        self._exit_stack = ExitStack()
        self._association: Association | None = None

    def connect(self) -> None:
        if not (self._association and self._association.is_established):
            self._open_association()

    def close(self) -> None:
        self._association = None
        self._exit_stack.close()

    def check(self) -> str:
        self._open_association(VERIFICATION)
        roles = self.destination.objects
        omitted_roles = [role for role in roles if not self._is_accepted(_CLASSES_BY_ROLE[role])]
        for role in omitted_roles:
            if role not in OPTIONAL_CLASSES or len(omitted_roles) == len(roles):
                self._require_class(_CLASSES_BY_ROLE[role])
        if self.destination.commitment:
            self._require_class(STORAGE_COMMITMENT)
        if self._is_accepted(VERIFICATION):
            raise_for_status(self._send_request(Association.send_c_echo), "C-ECHO")
        frames_note = "" if self._is_accepted(_MULTI_FRAME_CLASS) else ", in single frames"
        omitted_names = " or ".join(_CLASSES_BY_ROLE[role].name for role in omitted_roles)
        omitted_note = omitted_names and f" It does not accept {omitted_names}, which is optional."
        return f"{self._remote} accepts reports and images{frames_note}.{omitted_note}"

    def request_commitment(
        self,
        transaction_uid: str,
        references: SopReferences,
        record_result: Callable[[str, list[str]], object],
        should_wait: Callable[[], bool],
    ) -> None:
        """Send the N-ACTION, keep the association open while `should_wait()`, then close it.

        A result on this association goes to `record_result(transaction_uid, failed_uids)`. A later
        one arrives at the listener.
        """
        assert self._association
        self._require_class(STORAGE_COMMITMENT)
        handler_threads: list[threading.Thread] = []

        def on_event_report(event: evt.Event) -> tuple[int, None]:
            handler_threads.append(threading.current_thread())
            failed_uids = read_failed_uids(event.event_type, event.event_information)
            if failed_uids is not None:
                record_result(event.event_information.TransactionUID, failed_uids)
            return int(DimseStatus.SUCCESS), None

        self._association.bind(evt.EVT_N_EVENT_REPORT, on_event_report)
        request = build_commitment_dataset(
            transaction_uid, ((*reference, None) for reference in references)
        )
        try:
            status_code = self._send_request(
                lambda association: association.send_n_action(
                    request, REQUEST_ACTION_TYPE, STORAGE_COMMITMENT, STORAGE_COMMITMENT_INSTANCE
                )[0]
            )
            raise_for_status(status_code, "the Storage Commitment request")
            while self._association.is_established and should_wait():
                time.sleep(_POLL_SECONDS)
        finally:
            # pynetdicom responds to an N-EVENT-REPORT on another thread. Release only after that.
            for thread in handler_threads:
                thread.join()
            self.close()

    def _store_dataset(self, dataset: Dataset) -> None:
        self._require_class(dataset.SOPClassUID)
        status_code = self._send_request(lambda association: association.send_c_store(dataset))
        raise_for_status(status_code, dataset.SOPClassUID.name)

    def _open_association(self, *service_classes: str) -> None:
        self.close()
        if self.destination.commitment:
            service_classes += (STORAGE_COMMITMENT,)
        contexts = [
            build_context(sop_class, syntax)
            for sop_class in dict.fromkeys((*_CLASSES_BY_ROLE.values(), _MULTI_FRAME_CLASS))
            for syntax in _TRANSFER_SYNTAXES
        ]
        contexts += [
            build_context(sop_class, list(_TRANSFER_SYNTAXES)) for sop_class in service_classes
        ]
        with translate_errors(DestinationUnavailableError):
            self._association = self._exit_stack.enter_context(
                open_association(self._calling_ae_title, self._remote, contexts)
            )

    def _is_accepted(self, sop_class: str) -> bool:
        assert self._association
        return is_class_accepted(self._association, sop_class)

    def _require_class(self, sop_class: uid.UID) -> None:
        if not self._is_accepted(sop_class):
            raise UnsupportedClassError(f"{self._remote} does not accept {sop_class.name}.")

    def _send_request(self, send: Callable[[Association], Dataset]) -> int:
        """Return the status code of the response. Raises TransientDeliveryError if none comes."""
        assert self._association
        try:
            response = send(self._association)
        except RuntimeError:  # raised by pynetdicom when the association has ended
            response = Dataset()
        if "Status" not in response:
            self._association.abort()
        with translate_errors(TransientDeliveryError):
            return get_response_status(response, self._remote)
