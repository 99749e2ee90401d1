"""Form helpers and study factories for the web tests."""

import html
import io
import re
from dataclasses import replace

import numpy as np
from PIL import Image
from sqlalchemy import update

from maculink.auth import accounts
from maculink.db.models.operations import ProcessHeartbeat
from maculink.db.models.studies import AuditEntry
from maculink.demo import datasets, synthetic_oct
from maculink.demo.scan_patterns import build_raster_lines
from maculink.domain.identity import PatientIdentity
from maculink.domain.results import Eye, GradeStatus, InstanceResult, ModelVersion
from maculink.imaging.loader import RejectedImage, load_image
from maculink.studies import progress
from maculink_models.arrays import SEGMENTATION_KEY
from maculink_models.types import BScanGrade, BScanProfile, Finding, FluidAreas, FluidLabel
from tests.support import factories

PASSWORD = "correct horse battery"


def get_form_value(page, name):
    return html.unescape(re.search(rf'name="{name}" value="([^"]*)"', page.text)[1])


def get_page_text(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.text)).split())


def decode_image(response):
    return np.asarray(Image.open(io.BytesIO(response.content)).convert("RGB")).astype(int)


def log_in(browser, username="dr.lee", password=PASSWORD, headers=None, **fields):
    csrf = get_form_value(browser.get("/login"), "csrf")
    form = {"username": username, "password": password, "csrf": csrf, **fields}
    return browser.post("/login", data=form, headers=headers)


def submit_form(browser, page, action, **fields):
    """Post a form with the hidden fields of a page that was loaded earlier."""
    hidden = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page.text))
    return browser.post(action, data=hidden | fields)


def create_bearer_header(site, scope, username=None):
    token = accounts.create_token(site, f"for-{scope}", accounts.Scope(scope), username)
    return {"Authorization": f"Bearer {token}"}


def make_patient(number):
    return PatientIdentity(f"P{number}", "CLINIC", f"Patient^No{number}", "19450302", "F")


def create_scanned_study(site, patient, date="", **findings):
    """A study of one line scan. Returns its id."""
    return factories.create_graded_study(
        site, factories.make_study_identity(patient, date), factories.make_line_scan(**findings)
    )


def update_rows(site, table, row_id=None, **values):
    with site.write() as session:
        session.execute(update(table).where(row_id is None or table.id == row_id).values(values))


def insert_rows(site, *rows):
    with site.write() as session:
        session.add_all(rows)


def register_processes(site, roles=("listener", "grader", "courier")):
    insert_rows(
        site,
        *(ProcessHeartbeat(name=role, role=role, host="here", pid=1, ready=True) for role in roles),
    )


def list_audit_entries(site):
    return [
        (entry.actor, entry.action, entry.study_id)
        for entry in factories.load_rows(site, AuditEntry)
    ]


def store_graded_instance(site, identity, dataset, heatmaps=None, **grades):
    """Store a real file, with a synthetic result. Returns the instance."""
    instance = factories.receive_instance(site, identity, dataset.SOPInstanceUID)
    image = load_image(datasets.save_dataset(dataset, site.data_directory.get_path(instance.file)))
    result = InstanceResult(
        str(instance.id), image.metadata, GradeStatus.GRADED, model=ModelVersion("m", "0")
    )
    if isinstance(image, RejectedImage):
        result = InstanceResult(result.key, image.metadata, image.status, image.reason)
    with site.write() as session:
        progress.record_first_grade(
            site, session, instance.id, replace(result, **grades), heatmaps or {}
        )
    return instance


def store_fluid_volume(site, identity, eye=Eye.RIGHT):
    """Seven B-scans on a localizer, each brighter than the last. The middle three show fluid."""
    pixels = np.arange(20, 160, 20, dtype=np.uint8)[:, None, None] + np.zeros((496, 512), np.uint8)
    localizer = datasets.build_spectralis_localizer(
        synthetic_oct.generate_localizer(), identity, eye
    )
    store_graded_instance(site, identity, localizer)
    opt = datasets.build_spectralis_opt(
        pixels, identity, eye, lines=build_raster_lines(7), localizer=localizer
    )
    wet = [2 <= frame <= 4 for frame in range(7)]
    heat = np.zeros((7, 8, 8), np.uint8)
    heat[wet, 2:6, 2:6] = 255
    bscans = tuple(
        BScanGrade(None, factories.make_finding(False), factories.make_finding(w)) for w in wet
    )
    return store_graded_instance(site, identity, opt, {"fluid": heat}, bscans=bscans)


def store_measured_volume(site, identity, srf_um, eye=Eye.RIGHT, bscan_count=13, has_amd=True):
    """A segmented raster that is 300 µm thick. Its middle three B-scans have `srf_um` of SRF."""
    localizer = datasets.build_spectralis_localizer(
        np.full((768, 768), 90, np.uint8), identity, eye
    )
    store_graded_instance(site, identity, localizer)
    pixels = np.full((bscan_count, 496, 512), 60, np.uint8)
    opt = datasets.build_spectralis_opt(
        pixels, identity, eye, lines=build_raster_lines(bscan_count), localizer=localizer
    )
    masks, bscans = np.zeros((bscan_count, 32, 32), np.uint8), []
    for index in range(bscan_count):
        distance = abs(index - bscan_count // 2)
        height_um = srf_um if distance <= 1 else 0
        masks[index, 12:20, 12:20] = FluidLabel.SRF if height_um else 0
        heights = (0,) * 24 + (height_um,) * 16 + (0,) * 24
        profile = BScanProfile(
            tuple(300 + height for height in heights),
            srf_um=heights if height_um else (),
            fovea_logit=8.0 - 4 * distance,
        )
        grade = BScanGrade(
            amd=Finding(has_amd, 0.9 if has_amd else 0.1, 0.3),
            fluid=Finding(bool(height_um), 0.95 if height_um else 0.02, 0.5),
            shows_fovea=distance == 0,
            areas=FluidAreas(0, height_um * 0.0015, 0),
            profile=profile,
        )
        bscans.append(grade)
    return store_graded_instance(
        site, identity, opt, {SEGMENTATION_KEY: masks}, bscans=tuple(bscans)
    )


def create_follow_up(site):
    """Two visits of one eye, six weeks apart, with half as much SRF at the second."""
    for visit_date, srf_um in (("20260105", 120), ("20260216", 60)):
        store_measured_volume(site, factories.make_study_identity(date=visit_date), srf_um)


def create_two_eye_study(site, patient=factories.DEFAULT_PATIENT):
    """Fluid in the right eye, and nothing in the left. Returns the study's id."""
    scans = factories.make_line_scan(fluid=True), factories.make_line_scan(Eye.LEFT)
    return factories.create_graded_study(site, factories.make_study_identity(patient), *scans)
