"""C-STORE as SCP, streamed to the spool: for the listener, and for C-GET sub-operations.

It runs on the thread that reads the socket, so a slow disk applies TCP backpressure instead of
filling memory, and the response needs no thread switch.
"""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from pydicom import Dataset
from pydicom.uid import UID
from pynetdicom.association import Association
from pynetdicom.dimse_messages import C_STORE_RQ
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.dsutils import create_file_meta, encode_file_meta

from maculink.intake.spool import SpoolWriter, StoreRejectedError
from maculink.network.associations import IMPLEMENTATION_CLASS_UID, IMPLEMENTATION_VERSION_NAME
from maculink.network.pynetdicom_patches import BlockingDimseProvider
from maculink.network.status import DimseStatus

log = logging.getLogger(__name__)

_COMMAND_BIT, _LAST_FRAGMENT_BIT = 1, 2  # in the message control header, PS3.8 E.2
_PREAMBLE = bytes(128) + b"DICM"


@dataclass
class _StoreOperation:
    command: Dataset
    context_id: int
    writer: SpoolWriter
    has_response: bool = False


class StoreScpProvider(BlockingDimseProvider):
    def __init__(
        self, association: Association, create_writer: Callable[[str], SpoolWriter]
    ) -> None:
        """`create_writer` gets each request's Move Originator AE Title, or an empty string."""
        super().__init__(association)
        self._create_writer = create_writer
        self._operation: _StoreOperation | None = None
        self.last_store_time = -math.inf
        """When the last fragment of a C-STORE was processed, in monotonic seconds."""
        self.last_rejection: StoreRejectedError | None = None

    @property
    def is_receiving(self) -> bool:
        return self._operation is not None

    def receive_fragment(self, context_id: int, fragment: bytes) -> None:
        if (operation := self._operation) is None:
            super().receive_fragment(context_id, fragment)
            if not isinstance(self.message, C_STORE_RQ):
                return
            command, self.message = self.message.command_set, None
            self._begin_operation(command, context_id)
        elif fragment[0] & _COMMAND_BIT or context_id != operation.context_id:
            self._abort_operation()
            raise ValueError("Another message interrupted a C-STORE data set.")
        else:
            operation.writer.write(memoryview(fragment)[1:])
            if fragment[0] & _LAST_FRAGMENT_BIT:
                operation.writer.finish()
                self._send_response(operation)
                self._operation = None
        if self._operation and self._operation.writer.rejection:
            # A failure may be sent while the data set is still arriving (PS3.7 9.3.1.3).
            self._send_response(self._operation)
        self.last_store_time = time.monotonic()

    def close(self) -> None:
        self._abort_operation()
        super().close()

    def _begin_operation(self, command: Dataset, context_id: int) -> None:
        file_meta = create_file_meta(
            sop_class_uid=command.AffectedSOPClassUID,
            sop_instance_uid=command.AffectedSOPInstanceUID,
            transfer_syntax=self.assoc._accepted_cx[context_id].transfer_syntax[0],
            implementation_uid=IMPLEMENTATION_CLASS_UID,
            implementation_version=IMPLEMENTATION_VERSION_NAME,
        )
        file_header = _PREAMBLE + encode_file_meta(file_meta)
        move_originator = str(command.get("MoveOriginatorApplicationEntityTitle") or "").strip()
        self._operation = _StoreOperation(command, context_id, self._create_writer(move_originator))
        self._operation.writer.write(file_header)

    def _send_response(self, operation: _StoreOperation) -> None:
        if operation.has_response:
            return
        operation.has_response = True
        response = C_STORE()
        response.MessageIDBeingRespondedTo = operation.command.MessageID
        response.Status = int(DimseStatus.SUCCESS)
        if rejection := operation.writer.rejection:
            self.last_rejection = rejection
            response.Status = int(rejection.status)
            response.ErrorComment = rejection.comment  # type: ignore[assignment]
        with suppress(ValueError, TypeError):  # optional, and pynetdicom rejects an overlong UID
            response.AffectedSOPClassUID = UID(operation.command.AffectedSOPClassUID)
            response.AffectedSOPInstanceUID = UID(operation.command.AffectedSOPInstanceUID)
        self.send_msg(response, operation.context_id)

    def _abort_operation(self) -> None:
        operation, self._operation = self._operation, None
        if operation:
            if not operation.writer.rejection:
                log.warning("%s stopped sending within an instance.", self.assoc.remote["address"])
            operation.writer.abort()
