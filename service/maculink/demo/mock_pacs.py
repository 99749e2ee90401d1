"""The demo's DICOM peers: a store SCU as the device, and a store SCP as the PACS."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from pydicom import Dataset
from pynetdicom import AllStoragePresentationContexts, build_context, evt

from maculink.network.associations import (
    LocalEntity,
    PeerError,
    RemoteEntity,
    get_response_status,
    open_association,
)


@dataclass
class MockPacs:
    """Keeps what it receives in memory."""

    port: int = 0
    received: dict[str, list[bytes]] = field(default_factory=lambda: defaultdict(list))
    """Part 10 files, by study UID."""

    def handle_store(self, event: evt.Event) -> int:
        self.received[event.dataset.StudyInstanceUID].append(event.encoded_dataset())
        return 0


@contextmanager
def run_mock_pacs() -> Iterator[MockPacs]:
    """Run a store SCP on a free loopback port."""
    pacs, entity = MockPacs(), LocalEntity("PACS", timeout_seconds=60)
    entity.supported_contexts = AllStoragePresentationContexts
    handlers: list[evt.EventHandlerType] = [(evt.EVT_C_STORE, pacs.handle_store)]
    server = entity.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers)
    assert server is not None
    pacs.port = server.server_address[1]
    try:
        yield pacs
    finally:
        server.shutdown()


def send_datasets(datasets: Sequence[Dataset], remote: RemoteEntity) -> None:
    """Store `datasets` on one association. Raises `PeerError` if one is refused."""
    contexts = {(dataset.SOPClassUID, dataset.file_meta.TransferSyntaxUID) for dataset in datasets}
    with open_association(
        "DEVICE", remote, [build_context(*context) for context in contexts]
    ) as association:
        for dataset in datasets:
            response = association.send_c_store(dataset)
            if status := get_response_status(response, remote):
                cause = response.get("ErrorComment", f"status 0x{status:04X}")
                raise PeerError(f"{remote} refused an image: {cause}.")
