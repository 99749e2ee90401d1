import struct

import numpy as np
import pytest

from maculink.demo.scan_patterns import build_radial_lines, build_raster_lines
from maculink.domain.results import Eye, GradeStatus
from maculink.domain.scan_geometry import convert_lines_to_mm
from maculink.imaging.heidelberg.loader import detect_export_format, iter_exported_scans
from maculink_models import extras
from tests.imaging.factories import generate_bscans
from tests.imaging.heidelberg_exports import (
    EXPORT_WRITERS,
    LOCALIZER,
    build_e2e_records,
    write_e2e,
    write_e2e_records,
    write_vol,
    write_xml,
)

LINES = build_raster_lines(3)


@pytest.fixture(params=EXPORT_WRITERS)
def write_export(request, tmp_path):
    def write(lines=LINES, **options):
        path = tmp_path / f"scan.{request.param.upper()}"
        return EXPORT_WRITERS[request.param](path, generate_bscans(), lines, **options)

    return write


def load_export(path):
    return list(iter_exported_scans(path, detect_export_format(path)))


def assert_failed(path, expected_reason):
    [scan] = load_export(path)
    assert scan.image.status is GradeStatus.FAILED
    assert expected_reason in scan.image.reason


@pytest.mark.parametrize("lines", [LINES, build_radial_lines(3)], ids=["raster", "radial"])
def test_export_gives_pixels_laterality_scale_and_positions(write_export, lines):
    [scan] = load_export(write_export(lines, eye="OS"))
    metadata = scan.image.metadata
    assert np.array_equal(scan.image.pixels, generate_bscans())
    assert np.array_equal(scan.localizer.pixels[0], LOCALIZER)
    assert (metadata.eye, metadata.scale_assumed) == (Eye.LEFT, False)
    assert metadata.spacing.axial_mm == pytest.approx(0.003872)
    assert metadata.spacing.lateral_mm * metadata.columns == pytest.approx(5.9)
    actual, expected = (
        convert_lines_to_mm([(line, metadata) for line in item]) for item in (metadata.lines, lines)
    )
    for actual_line, expected_line in zip(actual, expected, strict=True):
        assert actual_line.direction == pytest.approx(expected_line.direction, abs=1e-4)
        offset = actual_line.midpoint - actual[0].midpoint
        assert offset == pytest.approx(expected_line.midpoint - expected[0].midpoint, abs=1e-3)


def test_missing_laterality_is_unknown(write_export):
    assert load_export(write_export(eye=""))[0].image.metadata.eye is None


def test_circle_is_skipped(write_export):
    [scan] = load_export(write_export(pattern=2))
    assert (scan.image.status, "circle" in scan.image.reason) == (GradeStatus.SKIPPED, True)


@pytest.mark.parametrize("fraction", [0.01, 0.5, 0.96, 0.999])
def test_truncated_export_fails(write_export, fraction):
    path = write_export()
    content = path.read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    assert_failed(path, "cut short")


def test_e2e_fixture_matches_eyepy_reader(tmp_path):
    from eyepy.io import HeE2eReader

    with HeE2eReader(write_e2e(tmp_path / "a.e2e", generate_bscans(), LINES)) as reader:
        [series] = reader.series
        assert [meta["aktImage"] for meta in series.get_bscan_meta()] == [0, 1, 2]
        assert series.slices[2].get_bscan().shape == generate_bscans().shape[1:]


def test_e2e_missing_last_bscan_fails(tmp_path):
    records = build_e2e_records(generate_bscans(), LINES)
    assert_failed(write_e2e_records(tmp_path / "a.e2e", records[:-2]), "cut short")


def test_limits_apply_before_decoding(tmp_path):
    for write, offset, expected in ((write_vol, 16, "frames"), (write_e2e, 124, "records")):
        path = write(tmp_path / "scan", generate_bscans(), LINES)
        content = bytearray(path.read_bytes())
        struct.pack_into("<L", content, offset, 1 << 30)
        path.write_bytes(content)
        assert_failed(path, expected)
    path = write_xml(tmp_path / "a.xml", generate_bscans(), LINES)
    text = path.read_text()
    path.write_text(text.replace("<Height>80<", "<Height>1000000<"))
    assert_failed(path, "over the limit")
    path.write_text(text.replace("<BODY>", "<BODY>" + "<a/>" * 400_000))
    assert_failed(path, "over the limit")


def test_xml_with_missing_bscan_fails(tmp_path):
    path = write_xml(tmp_path / "a.xml", generate_bscans(), LINES)
    (tmp_path / "B1.tif").unlink()
    assert_failed(path, "missing")


def test_xml_accepts_windows_encoding_and_decimal_commas(tmp_path):
    path = write_xml(tmp_path / "a.xml", generate_bscans(), LINES)
    expected = load_export(path)[0].image.metadata
    path.write_text(path.read_text().replace(">0.", ">0,"), encoding="cp1252")
    assert load_export(path)[0].image.metadata == expected


def test_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(extras, "has_extra", lambda _: False)
    assert_failed(write_vol(tmp_path / "a.vol", generate_bscans(), LINES), "maculink[heidelberg]")
