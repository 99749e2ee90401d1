"""Scans in by DCMTK's storescu, results out to its storescp, through one `maculink serve`."""

import json
import re
import subprocess

import numpy as np
import pytest
from PIL import Image
from pydicom.encaps import encapsulate
from pydicom.uid import JPEGLosslessSV1
from skimage.data import retina

from maculink.demo import datasets, synthetic_oct
from maculink.domain.identity import PatientIdentity
from maculink.domain.results import Eye
from tests.support.external_tools import find_program
from tests.support.job_runner import make_synthetic_scan
from tests.support.real_images import HAS_REAL_IMAGES, list_real_images
from tests.support.service_process import ServiceProcess, StoreScpProcess

PATIENT = PatientIdentity("H-20771", "HEYEX", "Müller^Jörg", "19390214", "M")


def load_volume(label, condition):
    """Seven B-scans of `test` patients, each on seven slices, or else a drawn volume."""
    if not HAS_REAL_IMAGES:
        return synthetic_oct.generate_volume(condition)
    images = (Image.open(row["path"]) for row in list_real_images("oct", split="test", label=label))
    matching = [np.asarray(p.convert("L")) for p in images if p.size == (512, 496)]
    return np.repeat(matching[:7], 7, axis=0)


def load_normal_photograph():
    if not HAS_REAL_IMAGES:
        return retina()
    row = list_real_images("fundus", split="test", finding="normal fundus", eye="L")[0]
    return np.asarray(Image.open(row["path"]).convert("RGB"))


def send_spectralis_scan(service, identity, bscans):
    localizer = datasets.build_spectralis_localizer(
        synthetic_oct.generate_localizer(0), identity, Eye.RIGHT
    )
    files = service.save_datasets(
        localizer, datasets.build_spectralis_opt(bscans, identity, localizer=localizer)
    )
    subprocess.run([find_program("dcmcjpeg"), "+e1", files[1], files[1]], check=True)
    assert service.try_send_files(*files, proposing=["-xs"])


def make_undecodable_scan(identity):
    scan = make_synthetic_scan(identity)
    scan.file_meta.TransferSyntaxUID = JPEGLosslessSV1
    scan.PixelData = encapsulate([b"\xff\xd8 no picture here "] * 2)
    scan["PixelData"].VR = "OB"
    return scan


def test_mixed_studies_are_graded_and_delivered(tmp_path):
    pacs = StoreScpProcess(tmp_path / "pacs")
    service = ServiceProcess(tmp_path, destinations=[pacs.destination], quiet_seconds=2)
    # Studies of one day would be triaged as one visit.
    broken, wet, normal, photographed = (
        datasets.create_study(PATIENT, f"2026010{day}") for day in range(1, 5)
    )
    trace = tmp_path / "trace"
    strace_command = [
        find_program("strace"),
        "-f",
        "--seccomp-bpf",
        "-e",
        "connect,sendto,sendmsg",
        "-o",
        trace,
    ]

    with pacs.run_server(), service.run_service(command_prefix=strace_command) as process:
        assert service.is_healthy()
        assert service.try_send_files(
            *service.save_datasets(make_undecodable_scan(broken)), proposing=["-xs"]
        )
        send_spectralis_scan(service, wet, load_volume("CNV", "fluid"))
        send_spectralis_scan(service, normal, load_volume("NORMAL", "normal"))
        photograph = datasets.build_photograph(load_normal_photograph(), photographed, Eye.LEFT)
        assert service.try_send_files(*service.save_datasets(photograph), proposing=["-xy"])
        service.wait_for_studies(broken, wet, normal, photographed)
        lines = [json.loads(line) for line in service.run_command("studies", "--json").splitlines()]

    assert [(s["study_instance_uid"], s["urgency"], s["instances"], s["state"]) for s in lines] == [
        (wet.study_instance_uid, "urgent", 2, "done"),
        (broken.study_instance_uid, "review", 1, "failed"),
        (normal.study_instance_uid, "none", 2, "done"),
        (photographed.study_instance_uid, "none", 1, "done"),
    ]
    assert "Right eye: grading failed" in lines[1]["reason"]

    received = pacs.read_datasets_by_study()
    for line in lines:
        results = received[line["study_instance_uid"]]
        for result in results:
            patient_fields = (result.PatientID, result.IssuerOfPatientID, str(result.PatientName))
            assert patient_fields == (PATIENT.id, PATIENT.issuer, PATIENT.name)
            validation = subprocess.run(
                [find_program("dciodvfy"), result.filename], capture_output=True
            )
            assert b"Error" not in validation.stderr
        (report,) = (result for result in results if result.Modality == "SR")
        text = subprocess.run(
            [find_program("dsrdump"), "+Pl", report.filename], capture_output=True, check=True
        )
        assert line["reason"].encode() in text.stdout
        assert {"SR", "DOC"} < {result.Modality for result in results}, "an SR, a PDF and images"
    service.assert_reports_received(pacs)

    assert process.returncode == 0
    assert not re.search("ller|20771", service.read_log()), "the log names a patient"
    assert "Nobody can log in yet" in service.read_log()
    assert service.site.data_directory.root.stat().st_mode & 0o077 == 0
    # Port 0 is how getaddrinfo asks the kernel for a route: nothing is sent.
    connected_addresses = set(
        re.findall(r'sin6?_port=htons\(([1-9]\d*)\).*?"([\d.:a-f]+)"', trace.read_text())
    )
    assert connected_addresses == {(str(pacs.port), "127.0.0.1")}


@pytest.mark.parametrize("role", ["listener", "web"])
def test_port_in_use_prints_one_line(tmp_path, role):
    pacs = StoreScpProcess(tmp_path / "pacs")
    service = ServiceProcess(tmp_path, **{role: {"port": pacs.port}})
    with pacs.run_server():
        assert service.start(role).wait() == 1
    (line,) = service.read_log().splitlines()
    assert str(pacs.port) in line
