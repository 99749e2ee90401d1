"""A real Orthanc with its DICOMweb plugin, on free ports and reached over loopback."""

import json
import os
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import httpx
import pydicom
import pytest

from tests.support.external_tools import find_free_port, find_program, is_listening, wait_until

DICOMWEB_PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")


@dataclass(frozen=True)
class Orthanc:
    port: int
    http: httpx.Client
    ae_title: str = "ORTHANC"

    @property
    def peer(self):
        """Settings for [archive], or with a name for [[destinations]]."""
        return {"host": "127.0.0.1", "port": self.port, "ae_title": self.ae_title}

    @property
    def dicomweb_url(self):
        return str(self.http.base_url.join("/dicom-web"))

    def register_modality(self, ae_title, port):
        """Allow associations to a listener, for C-MOVE, C-STORE and Storage Commitment."""
        modality = {"AET": ae_title, "Host": "127.0.0.1", "Port": port}
        self.http.put(f"/modalities/{ae_title}", json=modality).raise_for_status()

    def upload_dataset(self, dataset):
        """Returns Orthanc's own id for the instance."""
        dataset.save_as(content := BytesIO(), enforce_file_format=True)
        response = self.http.post("/instances", content=content.getvalue())
        return response.raise_for_status().json()["ID"]

    def download_datasets(self):
        files = (self.http.get(f"/instances/{i}/file") for i in self.http.get("/instances").json())
        return [pydicom.dcmread(BytesIO(file.content)) for file in files]

    def delete_all(self):
        for patient in self.http.get("/patients").json():
            self.http.delete(f"/patients/{patient}").raise_for_status()


@contextmanager
def run_orthanc(**settings):
    """`settings` are Orthanc's own, such as LimitFindResults=2."""
    port, http_port = find_free_port(), find_free_port()
    with tempfile.TemporaryDirectory() as directory:
        defaults = {
            "StorageDirectory": directory,
            "IndexDirectory": directory,
            "Plugins": [str(DICOMWEB_PLUGIN)],
            "DicomAet": "ORTHANC",
            "DicomPort": port,
            "HttpPort": http_port,
            "RemoteAccessAllowed": False,
            "AuthenticationEnabled": False,
            "DicomAlwaysAllowFind": True,
            "DicomAlwaysAllowGet": True,
            "DicomAlwaysAllowMove": True,
            "UnknownSopClassAccepted": True,
            "DefaultEncoding": "Utf8",
            "SyncStorageArea": False,
            "HttpThreadsCount": 4,
        }
        file = Path(directory) / "orthanc.json"
        file.write_text(json.dumps(defaults | settings))
        log = Path(directory) / "log"
        environment = os.environ | {"TCP_NODELAY": "1"}  # or its DCMTK waits 40 ms a message
        with (
            subprocess.Popen(
                [find_program("Orthanc"), f"--logfile={log}", file], env=environment
            ) as process,
            httpx.Client(base_url=f"http://127.0.0.1:{http_port}", trust_env=False) as http,
        ):
            try:
                wait_until(lambda: process.poll() is not None or is_listening(http_port), "Orthanc")
                assert process.poll() is None, log.read_text()
                http.timeout = 60
                yield Orthanc(port, http)
            finally:
                process.kill()


@pytest.fixture(scope="session")
def _shared_orthanc():
    with run_orthanc() as server:
        yield server


@pytest.fixture
def orthanc(_shared_orthanc):
    """Empty at the start of each test."""
    _shared_orthanc.delete_all()
    return _shared_orthanc
