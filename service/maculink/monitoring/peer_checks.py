"""Connection checks for destinations, alert channels and the archive."""

from contextlib import closing

from pynetdicom import build_context

from maculink.config.settings import AlertChannel, ArchiveSettings, Config, Destination, is_loopback
from maculink.delivery.factory import create_delivery_client
from maculink.monitoring.check_warning import CheckWarningError
from maculink.network.associations import RemoteEntity, open_association
from maculink.network.service_classes import STUDY_ROOT_FIND, STUDY_ROOT_GET, STUDY_ROOT_MOVE
from maculink_models.errors import MaculinkError

_RETRIEVE_CLASSES = {"get": STUDY_ROOT_GET, "move": STUDY_ROOT_MOVE}


def check_peer(config: Config, peer: Destination | AlertChannel) -> str:
    """Return what was verified. Raises `CheckWarningError`, or `MaculinkError` on failure."""
    with closing(create_delivery_client(config, peer)) as client:
        try:
            message = client.check()
        except MaculinkError as error:
            is_dicom = isinstance(peer, Destination) and bool(peer.ae_title)
            raise _add_connection_advice(error, config, is_dicom) from None
    host = (peer.url.host or "").strip("[]") if peer.url else peer.host or ""
    if is_loopback(host):
        return message
    if peer.url and peer.url.scheme == "http":
        raise CheckWarningError(f"{message} Patient data would be sent unencrypted: use https.")
    if isinstance(peer, Destination) and peer.commitment and is_loopback(config.listener.host):
        raise CheckWarningError(
            f"{message} It cannot connect back for Storage Commitment: listener.host is loopback."
        )
    return message


def check_archive(config: Config, archive: ArchiveSettings) -> str:
    """Return what was verified. Raises `MaculinkError` if query or retrieve is unavailable."""
    remote = RemoteEntity.from_settings(archive)
    contexts = [build_context(uid) for uid in (STUDY_ROOT_FIND, *_RETRIEVE_CLASSES.values())]
    try:
        with open_association(config.listener.ae_title, remote, contexts) as association:
            accepted = {context.abstract_syntax for context in association.accepted_contexts}
    except MaculinkError as error:
        raise _add_connection_advice(error, config, is_dicom=True) from None
    required = (STUDY_ROOT_FIND, _RETRIEVE_CLASSES[archive.retrieve])
    if missing := [sop_class.name for sop_class in required if sop_class not in accepted]:
        raise MaculinkError(
            f"{remote} does not offer {' or '.join(missing)}. "
            "Allow that there, or change archive.retrieve."
        )
    return f"{remote} offers C-FIND and C-{archive.retrieve.upper()}."


def _add_connection_advice(error: MaculinkError, config: Config, is_dicom: bool) -> MaculinkError:
    state = f"running and set up for {config.listener.ae_title}" if is_dicom else "running"
    return MaculinkError(f"{error} Verify its settings here, and that it is {state}.")
