"""Serves one incoming association, from its request to its release or abort."""

import logging
import socket
from collections import defaultdict

from pydicom import uid
from pydicom.uid import UID
from pynetdicom import build_context, evt
from pynetdicom.association import Association
from pynetdicom.pdu_primitives import A_ASSOCIATE
from pynetdicom.presentation import PresentationContext
from pynetdicom.transport import AddressInformation

from maculink.dicom.sop_classes import is_storage_class, select_transfer_syntaxes
from maculink.intake.access_control import CallingEntity, identify_caller, parse_address
from maculink.intake.association_slots import AssociationSlots
from maculink.intake.spool import SpoolWriter
from maculink.intake.storage_commitment import StorageCommitmentScp
from maculink.intake.store_scp import StoreScpProvider
from maculink.intake.transfer import Transfer
from maculink.network.associations import LocalEntity
from maculink.network.pynetdicom_patches import MAX_PDU_BYTES, ConnectedSocket, patch_association
from maculink.network.service_classes import STORAGE_COMMITMENT, VERIFICATION
from maculink.site import Site

log = logging.getLogger(__name__)

IDLE_TIMEOUT_SECONDS = 600
"""Some devices keep one association open through a whole examination."""

# Result, source and reason of an A-ASSOCIATE-RJ, PS3.8 9.3.4.
_CALLING_AE_TITLE_NOT_RECOGNIZED = (1, 1, 3)
_LOCAL_LIMIT_EXCEEDED = (2, 3, 2)
_COMMITMENT_SYNTAXES = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)


class AssociationHandler:
    def __init__(
        self,
        site: Site,
        entity: LocalEntity,
        connection: socket.socket,
        slots: AssociationSlots,
        commitment_scp: StorageCommitmentScp,
    ) -> None:
        self._site, self._slots, self._commitment_scp = site, slots, commitment_scp
        self._caller = CallingEntity("", parse_address(connection.getpeername()[0]))
        self._transfer = Transfer(site)
        self._is_oct_context_refused = False
        association = self._association = Association(entity, "acceptor")
        association.network_timeout = IDLE_TIMEOUT_SECONDS
        # A peer that confirms the release has nothing left to send; an abort leaves that unknown.
        association.network_timeout_response = "A-RELEASE"
        association.requestor.address_info = AddressInformation.from_tuple(connection.getpeername())
        association.acceptor.address_info = AddressInformation.from_tuple(connection.getsockname())
        association.acceptor.ae_title = entity.ae_title
        association.acceptor.maximum_length = MAX_PDU_BYTES
        association.acceptor.implementation_version_name = entity.implementation_version_name
        association.bind(evt.EVT_REQUESTED, self._on_association_request)
        self.store_provider = StoreScpProvider(association, self._create_writer)
        patch_association(association, self.store_provider)
        association.set_socket(ConnectedSocket(association, connection))

    def serve(self) -> None:
        """Block until the association has ended and its outcome is recorded."""
        try:
            self._association.run_reactor()
        finally:
            self._slots.release(self.store_provider)
            self._association.dul.join()
            is_complete = self._association.is_released and not self._is_oct_context_refused
            self._transfer.close(is_complete=is_complete)

    def _on_association_request(self, event: evt.Event) -> None:
        # pynetdicom ignores an exception here. With no supported contexts, it then accepts none.
        association = self._association
        request = association.requestor.primitive
        assert request is not None
        caller = identify_caller(self._site.config, request.calling_ae_title, self._caller.address)
        self._caller = caller
        if not caller.is_known:
            log.warning("Refused %s: it is not among the [[senders]].", caller)
            association.acse.send_reject(*_CALLING_AE_TITLE_NOT_RECOGNIZED)
        elif not self._slots.acquire(self.store_provider, caller):
            log.warning("Refused %s for now: listener.max_associations are open.", caller)
            association.acse.send_reject(*_LOCAL_LIMIT_EXCEEDED)
        else:
            self._commitment_scp.bind_handlers(association, caller)
            association.acceptor.supported_contexts = self._select_contexts(request)

    def _select_contexts(self, request: A_ASSOCIATE) -> list[PresentationContext]:
        proposed_syntaxes: dict[UID, list[UID]] = defaultdict(list)
        for context in request.presentation_context_definition_list:
            proposed_syntaxes[UID(context.abstract_syntax or "")] += context.transfer_syntax
        contexts = []
        for sop_class, syntaxes in proposed_syntaxes.items():
            if accepted_syntaxes := self._select_syntaxes(sop_class, syntaxes):
                contexts.append(context := build_context(sop_class, list(accepted_syntaxes)))
                if sop_class == STORAGE_COMMITMENT:
                    context.scu_role = context.scp_role = True
            elif sop_class == uid.OphthalmicTomographyImageStorage:
                # The sender cannot send its OCT, so its photographs must not clear an eye.
                self._is_oct_context_refused = True
        return contexts

    def _select_syntaxes(self, sop_class: UID, proposed: list[UID]) -> list[UID]:
        caller, archive = self._caller, self._site.config.archive
        if sop_class == VERIFICATION:
            return proposed
        if sop_class == STORAGE_COMMITMENT:
            is_allowed = caller.sender or caller.is_commitment_provider
            return list(_COMMITMENT_SYNTAXES) if is_allowed else []
        if not (is_storage_class(sop_class) and (caller.sender or caller.is_archive)):
            return []
        secondary_capture = (caller.sender and caller.sender.secondary_capture) or (
            caller.is_archive and archive and archive.secondary_capture
        )
        syntaxes = select_transfer_syntaxes(sop_class, proposed, bool(secondary_capture))
        if not syntaxes:
            log.warning("%s offers %s in no syntax that can be decoded.", caller, sop_class.name)
        return syntaxes

    def _create_writer(self, move_originator: str) -> SpoolWriter:
        return SpoolWriter(
            self._site,
            self._transfer,
            self._caller.ae_title,
            lambda header: self._caller.resolve_origin(self._site, header, move_originator),
        )
