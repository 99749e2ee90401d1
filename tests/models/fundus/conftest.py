from pathlib import Path

import cv2
import pytest
from skimage import data

from maculink_models.fundus.field_of_view import find_field_of_view
from maculink_models.fundus.grader import FundusGrader
from maculink_models.fundus.preprocessing import MACULA_PREPROCESSING, crop_field
from maculink_models.fundus.training.pseudo_labels import detect_landmarks_by_rule
from maculink_models.runtime.bundle import Bundle, open_default_bundle
from maculink_models.types import Kind


@pytest.fixture(scope="session")
def retina():
    """A normal left eye, in the public domain."""
    return cv2.resize(data.retina(), (705, 705), interpolation=cv2.INTER_AREA)


@pytest.fixture(scope="session")
def grader():
    return FundusGrader(open_default_bundle(Kind.FUNDUS), threads=1)


@pytest.fixture(scope="session")
def crop(retina):
    field = find_field_of_view(retina)
    return crop_field(field, detect_landmarks_by_rule(field).landmarks, MACULA_PREPROCESSING)


@pytest.fixture(scope="session")
def released_bundle():
    return Bundle.open(Path(__file__).parents[2] / "golden/fixtures/bundles/fundus-default")
