"""DICOM clients for the listener: a conformant one, and one that is driven PDU by PDU."""

import socket
import struct
from contextlib import contextmanager
from io import BytesIO

import numpy as np
from pydicom import Dataset, uid
from pynetdicom import build_context
from pynetdicom.dsutils import decode, encode
from pynetdicom.pdu import A_ASSOCIATE_RQ
from pynetdicom.pdu_primitives import (
    A_ASSOCIATE,
    ImplementationClassUIDNotification,
    MaximumLengthNotification,
)
from sqlalchemy import select

from maculink.db.models.studies import Instance, Study
from maculink.db.models.transfers import TransferFailure
from maculink.demo.datasets import build_spectralis_opt, create_study
from maculink.network.associations import RemoteEntity, open_association
from tests.support.external_tools import wait_until
from tests.support.factories import load_rows

OPT = uid.OphthalmicTomographyImageStorage


def make_opt_dataset(study=None, frames=1, side=16):
    pixels = np.random.default_rng(0).integers(256, size=(frames, side, side), dtype=np.uint8)
    return build_spectralis_opt(pixels, study or create_study())


def set_sop_class(dataset, sop_class):
    dataset.SOPClassUID = dataset.file_meta.MediaStorageSOPClassUID = sop_class
    return dataset


def open_device_association(site, contexts, title="DEVICE", tls=None, **options):
    listener = site.config.listener
    remote = RemoteEntity("127.0.0.1", listener.port, listener.ae_title, tls)
    return open_association(title, remote, contexts, **options)


def send_instance(site, dataset, title="DEVICE", tls=None, **request):
    """The response's status data set."""
    context = build_context(dataset.SOPClassUID, dataset.file_meta.TransferSyntaxUID)
    with open_device_association(site, [context], title, tls) as association:
        return association.send_c_store(dataset, **request)


def list_instances(site):
    with site.read() as session:
        return session.scalars(select(Instance).order_by(Instance.id)).all()


def list_studies(site):
    with site.read() as session:
        return session.scalars(select(Study).order_by(Study.id)).all()


def list_transfer_failures(site):
    """Return (study id, SOP Instance UID or None) for each recorded failure."""
    return [(row.study_id, row.sop_instance_uid) for row in load_rows(site, TransferFailure)]


def wait_for_transfers(site, open_count=0):
    """Wait until only `open_count` journals remain."""
    wait_until(lambda: len(list(site.data_directory.root.glob("transfers/*"))) == open_count)


def list_orphaned_files(site):
    """Return the incoming and spool files that no database row references."""
    referenced_files = {
        site.data_directory.get_path(row.file) for row in list_instances(site) if row.file
    }
    return {
        *site.data_directory.incoming.iterdir(),
        *site.data_directory.root.glob("spool/*/*"),
    } - referenced_files


class RawDicomClient:
    """One presentation context, OPT in Explicit Little Endian, driven PDU by PDU."""

    def __init__(self, connection):
        self.socket = connection

    def request_association(self):
        request = A_ASSOCIATE()
        request.application_context_name = "1.2.840.10008.3.1.1.1"
        request.calling_ae_title, request.called_ae_title = "DEVICE", "MACULINK"
        context = build_context(OPT, uid.ExplicitVRLittleEndian)
        context.context_id = 1
        request.presentation_context_definition_list = [context]
        length, implementation = MaximumLengthNotification(), ImplementationClassUIDNotification()
        implementation.implementation_class_uid = "1.2.3"
        request.user_information = [length, implementation]
        self.socket.sendall(A_ASSOCIATE_RQ(request).encode())
        return self.read_pdu()[0]

    def send_fragment(self, control, data):
        self.socket.sendall(
            struct.pack(">BxLLBB", 4, len(data) + 6, len(data) + 2, 1, control) + data
        )

    def begin_store(self, sop_instance_uid="1.2.3"):
        command = Dataset()
        command.AffectedSOPClassUID, command.AffectedSOPInstanceUID = OPT, sop_instance_uid
        command.CommandField, command.MessageID = 1, 7
        command.Priority = command.CommandDataSetType = 0
        self.send_fragment(3, encode(command, True, True))

    def store_dataset(self, dataset):
        self.begin_store(dataset.SOPInstanceUID)
        self.send_fragment(2, encode(dataset, False, True))
        return self.read_response()

    def read_pdu(self):
        """A PDU's type and body; (None, b"") once the listener has closed the connection."""
        try:
            header = self.socket.recv(6, socket.MSG_WAITALL)
        except ConnectionResetError:
            header = b""
        if not header:
            return None, b""
        pdu_type, length = struct.unpack(">BxL", header)
        return pdu_type, self.socket.recv(length, socket.MSG_WAITALL)

    def read_response(self):
        pdu_type, body = self.read_pdu()
        assert pdu_type == 4
        return decode(BytesIO(body[6:]), True, True)


@contextmanager
def open_raw_client(site, is_associated=True, source="127.0.0.1"):
    address = ("127.0.0.1", site.config.listener.port)
    with socket.create_connection(address, source_address=(source, 0)) as connection:
        peer = RawDicomClient(connection)
        assert not is_associated or peer.request_association() == 2
        yield peer
