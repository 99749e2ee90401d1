"""Requesting an association, with errors that name the cause of a failure."""

import socket
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from pydicom import Dataset
from pydicom.uid import UID
from pynetdicom import AE, build_role
from pynetdicom.association import Association
from pynetdicom.pdu_primitives import A_ASSOCIATE
from pynetdicom.presentation import PresentationContext

from maculink.config.settings import ArchiveSettings, ClientTls, Destination
from maculink.network.log_filters import suppress_dicom_library_logs
from maculink.network.pynetdicom_patches import (
    MAX_PDU_BYTES,
    BlockingDimseProvider,
    ConnectedSocket,
    patch_association,
)
from maculink.network.tls import create_client_context
from maculink_models.errors import MaculinkError

IMPLEMENTATION_CLASS_UID = UID("2.25.108467231982054612739403355187420689117")
IMPLEMENTATION_VERSION_NAME = "MACULINK"


class PeerError(MaculinkError):
    """The peer was unreachable, rejected the association or ended it. A retry may succeed."""


@dataclass(frozen=True)
class RemoteEntity:
    host: str
    port: int
    ae_title: str
    tls: ClientTls | None = None
    timeout_seconds: float = 30
    """Applies to connecting, and to each period of inactivity after that."""

    @classmethod
    def from_settings(cls, peer: Destination | ArchiveSettings) -> Self:
        if not (peer.host and peer.port and peer.ae_title):
            raise ValueError("A DICOMweb destination has no host, port or ae_title.")
        return cls(peer.host, peer.port, peer.ae_title, peer.tls, peer.timeout_seconds)

    def __str__(self) -> str:
        return f"{self.ae_title} at {self.host}:{self.port}"


class LocalEntity(AE):
    """Maculink's application entity, as requestor and as acceptor."""

    def __init__(self, ae_title: str, timeout_seconds: float) -> None:
        suppress_dicom_library_logs()
        super().__init__(ae_title)
        self.implementation_class_uid = IMPLEMENTATION_CLASS_UID
        self.implementation_version_name = IMPLEMENTATION_VERSION_NAME
        self.maximum_pdu_size = MAX_PDU_BYTES
        self.acse_timeout = self.dimse_timeout = self.network_timeout = timeout_seconds


def open_connection(
    host: str, port: int, tls: ClientTls | None, timeout_seconds: float
) -> socket.socket:
    """Open a TCP connection, with TLS if `tls` is set. Raises PeerError."""
    context = create_client_context(tls) if tls else None
    try:
        connection = socket.create_connection((host, port), timeout_seconds)
        return context.wrap_socket(connection, server_hostname=host) if context else connection
    except ssl.SSLCertVerificationError as error:
        cause = f"its certificate is not trusted ({error.verify_message})"
    except ssl.SSLError as error:
        cause = f"the TLS handshake failed ({error.reason})"
    except TimeoutError:
        cause = f"no response in {timeout_seconds:g} s"
    except OSError as error:
        cause = error.strerror or str(error)
    raise PeerError(f"Cannot connect to {host}:{port}: {cause}.")


@contextmanager
def open_association(
    calling_ae_title: str,
    remote: RemoteEntity,
    contexts: Sequence[PresentationContext],
    *,
    scp_role_classes: Sequence[str] = (),
    dimse_factory: Callable[[Association], BlockingDimseProvider] = BlockingDimseProvider,
) -> Iterator[Association]:
    """Yield an established association. Release it on exit, or abort it after an exception.

    `scp_role_classes` are the SOP classes for which Maculink proposes the SCP role.
    Raises PeerError.
    """
    with open_connection(
        remote.host, remote.port, remote.tls, remote.timeout_seconds
    ) as connection:

        class Requestor(LocalEntity):
            def _create_socket(self, assoc: Association, *unused: Any) -> ConnectedSocket:
                patch_association(assoc, dimse_factory(assoc))
                return ConnectedSocket(assoc, connection)

        association = Requestor(calling_ae_title, remote.timeout_seconds).associate(
            remote.host,
            remote.port,
            list(contexts),
            remote.ae_title,
            MAX_PDU_BYTES,
            ext_neg=[build_role(uid, scp_role=True) for uid in scp_role_classes],
        )
        if not association.is_established:
            raise _build_association_error(association, remote)
        try:
            yield association
        except BaseException as error:
            had_ended = not association.is_established
            association.abort()
            # pynetdicom raises RuntimeError for a request on an association that has ended.
            if had_ended and isinstance(error, RuntimeError):
                raise PeerError(f"{remote} aborted the association.") from None
            raise
        association.release()


def is_class_accepted(association: Association, sop_class_uid: str) -> bool:
    return any(
        context.abstract_syntax == sop_class_uid for context in association.accepted_contexts
    )


def get_response_status(response: Dataset, remote: RemoteEntity) -> int:
    """Return the status code of a DIMSE response.

    Raises PeerError for an empty data set, which pynetdicom returns after a timeout or an abort.
    """
    if "Status" not in response:
        raise PeerError(
            f"{remote} aborted the association, "
            f"or sent no response in {remote.timeout_seconds:g} s."
        )
    return int(response.Status)


def _build_association_error(association: Association, remote: RemoteEntity) -> PeerError:
    # An A-ASSOCIATE-RJ stays on the queue if the connection closes immediately after it.
    response = association.acceptor.primitive or association.dul.peek_next_pdu()
    if not isinstance(response, A_ASSOCIATE):
        return PeerError(f"{remote} sent no DICOM response. Check the port, and TLS on both sides.")
    if response.result == 0:
        return PeerError(f"{remote} accepts none of the proposed SOP classes.")
    return PeerError(f"{remote} rejected the association: {response.reason_str}.")
