"""Property: loading a mutated file returns the correct pixels or a rejection reason."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maculink.acquisitions.assembly import assemble_acquisitions
from maculink.dicom import limits
from maculink.dicom.header import read_header
from maculink.domain.results import GradeStatus, InstanceResult
from maculink.imaging.loader import LoadedImage, load_image
from maculink_models.images.errors import UnreadableImageError
from maculink_models.types import BScanGrade, Finding, Kind
from tests.imaging.factories import (
    LOSSLESS_CONVERSIONS,
    STUDY,
    build_opt,
    convert_dicom,
    generate_bscans,
    save_dicom,
    write_file,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")

SYNTAXES = (
    "implicit",
    "deflated",
    "undefined-lengths",
    "rle",
    "jpeg-lossless-sv1",
    "jpeg-ls",
    "jpeg-2000",
)
INVALID_VALUES = st.one_of(
    st.binary(max_size=12),
    st.sampled_from([b"0", b"-1", b"1e999", b"nan\\nan", b"1e-320\\1e308", b"\\", b"\xff" * 16]),
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@pytest.fixture(scope="module")
def contents(directory):
    path = save_dicom(directory, build_opt())
    return [convert_dicom(path, LOSSLESS_CONVERSIONS[name]).read_bytes() for name in SYNTAXES]


def load_content(directory, content):
    """Run every reader on `content`, and return the result of `load_image`."""
    path = write_file(directory, content)
    for reader in (read_header, limits.check_file_limits):
        try:  # noqa: SIM105
            reader(path)
        except UnreadableImageError:
            pass
    image = load_image(path)
    path.unlink()
    if not isinstance(image, LoadedImage):
        assert "malformed (" not in image.reason, "unexpected exception type"
        assert not any(
            text in image.reason for text in ("Sample", STUDY.patient.id, directory.name)
        )
    elif image.metadata.kind is Kind.OCT:
        grades = (BScanGrade(fluid=Finding(True, 0.99)),) * len(image.pixels)
        [scan] = assemble_acquisitions(
            [InstanceResult("1", image.metadata, GradeStatus.GRADED, bscans=grades)]
        )
        assert scan.oct.fluid.present
    return image


@settings(max_examples=200)
@given(data=st.data())
def test_truncated_file_fails_or_decodes_completely(directory, contents, data):
    content = data.draw(st.sampled_from(contents))
    length = data.draw(st.integers(0, 2500) | st.integers(0, len(content) - 1))
    image = load_content(directory, content[:length])
    if isinstance(image, LoadedImage):
        assert np.array_equal(image.pixels, generate_bscans())
    else:
        assert image.status is GradeStatus.FAILED


@settings(max_examples=300)
@given(data=st.data())
def test_mutated_bytes_never_raise(directory, contents, data):
    content = bytearray(data.draw(st.sampled_from(contents)))
    for offset, value in data.draw(
        st.lists(st.tuples(st.integers(128, 2800), st.integers(0, 255)), max_size=4)
    ):
        content[offset] = value
    image = load_content(directory, content)
    assert image.pixels.dtype == np.uint8 if isinstance(image, LoadedImage) else image.reason


def iter_elements(dataset):
    for element in dataset:
        if element.keyword not in (
            "PixelData",
            "SpecificCharacterSet",
            "SOPClassUID",
            "SOPInstanceUID",
        ):
            yield dataset, element
        if element.VR == "SQ":
            for item in element.value:
                yield from iter_elements(item)


@settings(max_examples=200)
@given(data=st.data())
def test_mutated_elements_never_raise_or_drop_frames(directory, data):
    scan = build_opt()
    elements = list(iter_elements(scan))
    for index in data.draw(st.sets(st.integers(0, len(elements) - 1), min_size=1, max_size=3)):
        container, element = elements[index]
        value = data.draw(st.none() | INVALID_VALUES)
        if value is None or element.tag.is_private:
            del container[element.tag]
        else:
            container.add_new(element.tag, "OB", value)
    image = load_content(directory, save_dicom(directory, scan).read_bytes())
    assert (
        image.pixels.shape == generate_bscans().shape
        if isinstance(image, LoadedImage)
        else image.reason
    )
