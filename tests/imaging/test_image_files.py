import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps

from maculink.domain.results import Eye, GradeStatus
from maculink.imaging.loader import ImageFileOptions, load_image
from maculink.imaging.pixel_data import read_frames
from maculink_models.types import Kind
from tests.imaging.factories import (
    build_opt,
    compute_mean_difference,
    generate_bscans,
    load_rgb_pixels,
    save_dicom,
    write_file,
)

OCT, FUNDUS = ImageFileOptions(Kind.OCT), ImageFileOptions(Kind.FUNDUS)


def save_image(path, image, **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA"])
def test_bscan_is_identical_in_every_mode(tmp_path, suffix, mode):
    path = save_image(
        tmp_path / f"scan{suffix}", Image.fromarray(generate_bscans()[0]).convert(mode)
    )
    assert np.array_equal(load_image(path, file_options=OCT).pixels, generate_bscans()[:1])


@pytest.mark.parametrize("encode", [imagecodecs.png_encode, imagecodecs.tiff_encode])
@pytest.mark.parametrize("factor", [1, 16, 256, 257])
def test_16bit_samples_are_scaled(tmp_path, encode, factor):
    for pixels in (generate_bscans()[0], load_rgb_pixels()):
        path = write_file(tmp_path, encode(pixels * np.uint16(factor)), ".img")
        assert np.array_equal(read_frames(path)[0], pixels)


def test_float_tiff_is_scaled_from_unit_range(tmp_path):
    path = save_image(tmp_path / "scan.tif", generate_bscans()[0] / np.float32(255))
    assert np.array_equal(read_frames(path), generate_bscans()[:1])


def test_transparent_pixels_become_black(tmp_path):
    alpha = np.full(load_rgb_pixels().shape[:2], 255, np.uint8)
    alpha[40:] = 0
    [pixels] = read_frames(save_image(tmp_path / "a.png", np.dstack([load_rgb_pixels(), alpha])))
    assert np.array_equal(pixels[:40], load_rgb_pixels()[:40])
    assert not pixels[40:].any()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, suffix, orientation):
    image = Image.fromarray(load_rgb_pixels())
    image.getexif()[0x0112] = orientation
    path = save_image(
        tmp_path / f"rotated{suffix}",
        image,
        exif=image.getexif(),
        **({"quality": 98} if suffix == ".jpg" else {}),
    )
    assert (
        compute_mean_difference(read_frames(path)[0], np.asarray(ImageOps.exif_transpose(image)))
        < 3
    )


@pytest.mark.parametrize(("mode", "progressive"), [("RGB", True), ("CMYK", False)])
def test_progressive_and_cmyk_jpeg_preserve_color(tmp_path, mode, progressive):
    image = Image.fromarray(load_rgb_pixels()).convert(mode)
    path = save_image(tmp_path / "a.jpg", image, quality=98, progressive=progressive)
    assert compute_mean_difference(read_frames(path)[0], load_rgb_pixels()) < 3


def test_multipage_tiff_is_one_volume(tmp_path):
    first, *rest = map(Image.fromarray, generate_bscans())
    path = save_image(tmp_path / "v.tif", first, save_all=True, append_images=rest)
    assert np.array_equal(load_image(path, file_options=OCT).pixels, generate_bscans())
    assert np.array_equal(read_frames(path, [2]), generate_bscans()[2:])
    save_image(path, first, save_all=True, append_images=[first.resize((9, 9))])
    assert "pages differ" in load_image(path, file_options=OCT).reason


@pytest.mark.parametrize(
    ("columns", "given_width_mm", "width_mm"), [(512, None, 5.9), (768, None, 8.8), (512, 4.4, 4.4)]
)
def test_scan_width_is_default_or_given(tmp_path, columns, given_width_mm, width_mm):
    path = save_image(tmp_path / "a.png", np.zeros((496, columns), np.uint8))
    metadata = load_image(
        path, file_options=ImageFileOptions(Kind.OCT, Eye.LEFT, given_width_mm)
    ).metadata
    assert metadata.spacing.lateral_mm * columns == pytest.approx(width_mm)
    assert (metadata.eye, metadata.model, metadata.scale_assumed) == (Eye.LEFT, "Spectralis", False)


def test_file_options_do_not_apply_to_dicom(tmp_path):
    metadata = load_image(
        save_dicom(tmp_path, build_opt()), file_options=ImageFileOptions(Kind.FUNDUS, Eye.LEFT)
    ).metadata
    assert (metadata.kind, metadata.eye) == (Kind.OCT, Eye.RIGHT)


def test_wrong_modality_is_ungradable(tmp_path):
    for pixels, file_options in ((load_rgb_pixels(), OCT), (generate_bscans()[0], FUNDUS)):
        assert (
            load_image(save_image(tmp_path / "a.png", pixels), file_options=file_options).status
            is GradeStatus.UNGRADABLE
        )


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.6])
def test_truncated_image_fails(tmp_path, suffix, fraction):
    content = save_image(tmp_path / f"a{suffix}", load_rgb_pixels()).read_bytes()
    rejection = load_image(
        write_file(tmp_path, content[: int(fraction * len(content))], suffix), file_options=FUNDUS
    )
    assert (rejection.status, "damaged" in rejection.reason) == (GradeStatus.FAILED, True)


def test_oversized_image_is_rejected_before_decoding(tmp_path):
    path = save_image(tmp_path / "a.png", Image.new("1", (9000, 8000)))
    assert "over the limit" in load_image(path, file_options=OCT).reason


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("notes.txt", GradeStatus.SKIPPED),
        ("Thumbs.db", GradeStatus.SKIPPED),
        ("._scan.dcm", GradeStatus.SKIPPED),
        ("scan.dcm", GradeStatus.FAILED),
        ("IM0001", GradeStatus.FAILED),
        ("1.2.840.1", GradeStatus.FAILED),
        ("1.2.840.123", GradeStatus.FAILED),
    ],
)
def test_unrelated_files_are_skipped_and_possible_scans_fail(tmp_path, name, status):
    (tmp_path / name).write_text("text")
    assert load_image(tmp_path / name).status is status


def test_missing_kind_reason_names_option(tmp_path):
    assert "--as oct" in load_image(save_image(tmp_path / "a.png", load_rgb_pixels())).reason


@pytest.mark.parametrize("suffix", [".gif", ".pgm"])
def test_unsupported_image_format_fails_with_advice(tmp_path, suffix):
    rejection = load_image(
        save_image(tmp_path / f"scan{suffix}", generate_bscans()[0]), file_options=OCT
    )
    assert (rejection.status, rejection.reason[-16:]) == (GradeStatus.FAILED, "export it as PNG")


@pytest.mark.parametrize("suffix", [".fda", ".IMG"])
def test_vendor_format_fails_with_advice(tmp_path, suffix):
    rejection = load_image(write_file(tmp_path, b"not an image", suffix), file_options=OCT)
    assert (rejection.status, rejection.reason[-18:]) == (GradeStatus.FAILED, "export it as DICOM")


def test_16bit_white_is_zero_tiff_is_inverted(tmp_path):
    inverted = ~(generate_bscans()[0] * np.uint16(257))
    path = write_file(tmp_path, imagecodecs.tiff_encode(inverted, photometric="miniswhite"), ".tif")
    assert np.array_equal(read_frames(path), generate_bscans()[:1])
