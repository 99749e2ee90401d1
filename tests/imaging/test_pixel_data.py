import io

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames
from pydicom.pixels import convert_color_space

from maculink.dicom.transfer_syntaxes import TRANSFER_SYNTAXES
from maculink.domain.results import Eye, GradeStatus
from maculink.imaging.loader import load_image
from maculink.imaging.pixel_data import read_frames
from maculink_models.images.errors import UnreadableImageError
from maculink_models.types import Kind
from tests.imaging.factories import (
    LOSSLESS_CONVERSIONS,
    build_opt,
    build_photo,
    compute_mean_difference,
    convert_dicom,
    generate_bscans,
    load_rgb_pixels,
    replace_samples,
    save_dicom,
    set_attributes,
    write_file,
)

COMPRESSED = {
    name: LOSSLESS_CONVERSIONS[name]
    for name in ("rle", "jpeg-lossless-sv1", "jpeg-ls", "jpeg-2000")
}
parametrize_lossless = pytest.mark.parametrize(
    "command", LOSSLESS_CONVERSIONS.values(), ids=LOSSLESS_CONVERSIONS
)


def replace_streams(path, transform):
    dataset = pydicom.dcmread(path)
    streams = list(generate_frames(dataset.PixelData, number_of_frames=dataset.NumberOfFrames))
    dataset.PixelData = encapsulate(transform(streams))
    return save_dicom(path.parent, dataset)


def assert_fails(path, expected_reason):
    rejection = load_image(path)
    assert (rejection.status, rejection.metadata.kind, rejection.metadata.eye) == (
        GradeStatus.FAILED,
        Kind.OCT,
        Eye.RIGHT,
    )
    assert expected_reason in rejection.reason


@parametrize_lossless
def test_lossless_syntaxes_preserve_volume(tmp_path, command):
    path = save_dicom(tmp_path, build_opt())
    converted_path = convert_dicom(path, command)
    assert load_image(converted_path).metadata == load_image(path).metadata
    assert np.array_equal(read_frames(converted_path), generate_bscans())
    assert np.array_equal(read_frames(converted_path, [2, 0]), generate_bscans()[[2, 0]])


@parametrize_lossless
@pytest.mark.parametrize("bits", [12, 16])
def test_lossless_syntaxes_preserve_16bit_samples(tmp_path, command, bits):
    wide_dataset = replace_samples(
        build_opt(), generate_bscans().astype(np.uint16) << bits - 8, bits
    )
    assert np.array_equal(
        read_frames(convert_dicom(save_dicom(tmp_path, wide_dataset), command)), generate_bscans()
    )


@parametrize_lossless
@pytest.mark.parametrize("form", ["interleaved", "planar", "16-bit"])
def test_lossless_syntaxes_preserve_photograph(tmp_path, command, form):
    photograph = {
        "interleaved": build_photo(),
        "planar": replace_samples(
            build_photo(), np.moveaxis(load_rgb_pixels(), 2, 0), PlanarConfiguration=1
        ),
        "16-bit": replace_samples(build_photo(), load_rgb_pixels() * np.uint16(257)),
    }[form]
    assert np.array_equal(
        read_frames(convert_dicom(save_dicom(tmp_path, photograph), command))[0], load_rgb_pixels()
    )


@pytest.mark.parametrize(
    "command",
    [
        "dcmcjpeg +eb +q 98",
        "dcmcjpeg +eb +q 98 +cr",
        "dcmcjpeg +eb +q 98 +s4",
        "dcmcjpeg +ee +q 98 +bt",
        "dcmcjpls +en",
        "gdcmconv --j2k --lossy -q 55",
    ],
)
def test_lossy_syntaxes_preserve_brightness_and_color(tmp_path, command):
    for dataset, pixels in (
        (build_opt(), generate_bscans()),
        (build_photo(), load_rgb_pixels()[np.newaxis]),
    ):
        assert (
            compute_mean_difference(
                read_frames(convert_dicom(save_dicom(tmp_path, dataset), command)), pixels
            )
            < 2
        )


def test_lossless_syntaxes_are_preferred():
    lossy = {uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless, uid.JPEG2000}
    assert set(TRANSFER_SYNTAXES[-4:]) == lossy


@pytest.mark.parametrize("declared", ["YBR_FULL_422", "YBR_FULL", "RGB"])
def test_jpeg_baseline_is_converted_to_rgb_once(tmp_path, declared):
    photograph = build_photo(lossless=False, PhotometricInterpretation=declared)
    assert (
        compute_mean_difference(read_frames(save_dicom(tmp_path, photograph))[0], load_rgb_pixels())
        < 3
    )


def test_unmarked_rgb_jpeg_is_not_converted(tmp_path):
    stream = io.BytesIO()
    Image.frombytes("YCbCr", load_rgb_pixels().shape[1::-1], load_rgb_pixels()).save(
        stream, "JPEG", quality=98, subsampling=0
    )
    unmarked = stream.getvalue()[:2] + stream.getvalue()[20:]
    photograph = build_photo(
        lossless=False, PhotometricInterpretation="RGB", PixelData=encapsulate([unmarked])
    )
    assert (
        compute_mean_difference(read_frames(save_dicom(tmp_path, photograph))[0], load_rgb_pixels())
        < 2
    )


@pytest.mark.parametrize("command", ["dcmconv", *COMPRESSED.values()])
def test_ybr_full_is_converted(tmp_path, command):
    ybr = convert_color_space(load_rgb_pixels(), "RGB", "YBR_FULL")
    path = save_dicom(
        tmp_path, replace_samples(build_photo(), ybr, PhotometricInterpretation="YBR_FULL")
    )
    assert (
        compute_mean_difference(read_frames(convert_dicom(path, command))[0], load_rgb_pixels()) < 1
    )


def test_native_ybr_422_is_converted(tmp_path):
    pairs = convert_color_space(load_rgb_pixels(), "RGB", "YBR_FULL").reshape(-1, 6)[
        :, [0, 3, 1, 2]
    ]
    photograph = replace_samples(build_photo(), pairs, PhotometricInterpretation="YBR_FULL_422")
    assert (
        compute_mean_difference(read_frames(save_dicom(tmp_path, photograph))[0], load_rgb_pixels())
        < 3
    )


def test_palette_is_applied(tmp_path):
    indexed = Image.fromarray(load_rgb_pixels()).quantize(256)
    photograph = replace_samples(
        build_photo(), np.asarray(indexed), PhotometricInterpretation="PALETTE COLOR"
    )
    set_attributes(photograph, SamplesPerPixel=1, PlanarConfiguration=None)
    table = np.array(indexed.getpalette(), np.uint16).reshape(-1, 3) * 257
    for channel, entries in zip(("Red", "Green", "Blue"), table.T, strict=True):
        photograph.add_new(
            f"{channel}PaletteColorLookupTableDescriptor", "US", [len(entries), 0, 16]
        )
        photograph.add_new(f"{channel}PaletteColorLookupTableData", "OW", entries.tobytes())
    assert np.array_equal(read_frames(save_dicom(tmp_path, photograph))[0], indexed.convert("RGB"))


INVERTED = {"PhotometricInterpretation": "MONOCHROME1"}
SAMPLE_ENCODINGS = {
    "8 bits in 16": (lambda p: p, 16, {}),
    "8 bits stored in 16": (lambda p: p, 8, {}),
    "scaled to 16": (lambda p: p * 257, 16, {}),
    "scaled to 12": (lambda p: np.rint(p * (4095 / 255)), 12, {}),
    "12 bits declared as 16": (lambda p: p << 4, 16, {}),
    "12 bits under an overlay": (lambda p: p << 4 | 0x8000, 12, {}),
    "12 high bits": (lambda p: p << 8, 12, {"HighBit": 15}),
    "signed": (lambda p: p << 8 ^ 0x8000, 16, {"PixelRepresentation": 1}),
    "signed and positive": (lambda p: p << 7, 16, {"PixelRepresentation": 1}),
    "inverted 16": (lambda p: 65535 - p * 257, 16, INVERTED),
    "inverted 8 in 16": (lambda p: 255 - p, 16, INVERTED),
    "8 in 16, inverted": (lambda p: 65535 - p, 16, INVERTED),
}


@pytest.mark.parametrize(
    ("widen", "bits", "attributes"), SAMPLE_ENCODINGS.values(), ids=SAMPLE_ENCODINGS
)
def test_wide_samples_are_scaled_to_8bit(tmp_path, widen, bits, attributes):
    samples = widen(generate_bscans().astype(np.uint16)).astype(np.uint16)
    path = save_dicom(tmp_path, replace_samples(build_opt(), samples, bits, **attributes))
    assert np.array_equal(read_frames(path), generate_bscans())


def test_monochrome1_and_gray_rgb_match_monochrome2(tmp_path):
    as_rgb = {"SamplesPerPixel": 3, "PhotometricInterpretation": "RGB", "PlanarConfiguration": 0}
    for scan in (
        replace_samples(build_opt(), 255 - generate_bscans(), **INVERTED),
        replace_samples(build_opt(), np.stack([generate_bscans()] * 3, -1), **as_rgb),
    ):
        assert np.array_equal(load_image(save_dicom(tmp_path, scan)).pixels, generate_bscans())


def test_percent_range_is_scaled_up(tmp_path):
    percent = np.rint(generate_bscans() / 2.55).astype(np.uint16)
    assert (
        compute_mean_difference(
            read_frames(save_dicom(tmp_path, replace_samples(build_opt(), percent))),
            generate_bscans(),
        )
        < 1
    )


def test_dark_8bit_color_in_16bit_is_not_stretched(tmp_path):
    dark = load_rgb_pixels() // 3
    path = save_dicom(tmp_path, replace_samples(build_photo(), dark.astype(np.uint16)))
    assert np.array_equal(read_frames(path)[0], dark)


def test_single_frame_uses_range_of_whole_image(tmp_path):
    frames = generate_bscans() // np.array([1, 4, 1], np.uint16)[:, None, None]
    path = save_dicom(tmp_path, replace_samples(build_opt(), frames))
    assert np.array_equal(read_frames(path, [1])[0], frames[1])


def test_single_frame_has_frame_axis(tmp_path):
    path = save_dicom(tmp_path, build_opt(generate_bscans()[0], NumberOfFrames=None))
    assert read_frames(path).shape == (1, *generate_bscans()[0].shape)
    with pytest.raises(UnreadableImageError, match="no such frame"):
        read_frames(path, [1])


CORRUPTIONS = {
    "cut": lambda s: s[: len(s) // 4 * 2],
    "cut and closed": lambda s: s[: len(s) // 4 * 2] + b"\xff\xd9",
    "zeroed": lambda s: s[: len(s) // 3] + bytes(len(s) - len(s) // 3 - 4) + s[-4:],
    "not a stream": lambda s: bytes(range(250)) * 8,
}


@pytest.mark.parametrize("corruption", CORRUPTIONS.values(), ids=CORRUPTIONS)
@pytest.mark.parametrize("command", [*COMPRESSED.values(), "dcmcjpeg +eb"])
def test_corrupt_frame_fails_instance(tmp_path, command, corruption):
    path = convert_dicom(save_dicom(tmp_path, build_opt()), command)
    corrupt_path = replace_streams(
        path, lambda streams: [streams[0], corruption(streams[1]), streams[2]]
    )
    assert_fails(corrupt_path, "cut short or damaged")
    assert np.array_equal(read_frames(corrupt_path, [2]), read_frames(path, [2]))


@pytest.mark.parametrize("corruption", ["cut", "cut and closed"])
def test_truncated_16bit_jpeg_fails(tmp_path, corruption):
    path = convert_dicom(
        save_dicom(tmp_path, replace_samples(build_opt(), generate_bscans() * np.uint16(257))),
        "dcmcjpeg",
    )
    assert_fails(
        replace_streams(path, lambda s: [*s[:2], CORRUPTIONS[corruption](s[2])]), "cut short"
    )


def test_extraneous_jpeg_bytes_are_tolerated(tmp_path):
    path = save_dicom(tmp_path, build_photo(lossless=False))
    padded = replace_streams(path, lambda s: [s[0].rstrip(b"\0")[:-2] + bytes(20) + b"\xff\xd9"])
    assert np.array_equal(read_frames(padded), read_frames(path))


@pytest.mark.parametrize("command", ["dcmconv", *COMPRESSED.values()])
@pytest.mark.parametrize(
    "overrides",
    [
        {"NumberOfFrames": 2},
        {"NumberOfFrames": 4},
        {"NumberOfFrames": None},
        {"Rows": 40},
        {"Columns": 130},
    ],
    ids=str,
)
def test_header_mismatch_fails_instance(tmp_path, command, overrides):
    dataset = pydicom.dcmread(convert_dicom(save_dicom(tmp_path, build_opt()), command))
    assert_fails(save_dicom(tmp_path, set_attributes(dataset, **overrides)), "pixels")


def test_undeclared_frames_fail_without_offset_table(tmp_path):
    dataset = pydicom.dcmread(convert_dicom(save_dicom(tmp_path, build_opt()), "dcmcjpeg -ot"))
    assert_fails(save_dicom(tmp_path, set_attributes(dataset, NumberOfFrames=None)), "frames")


def test_truncated_or_missing_pixel_data_fails(tmp_path):
    assert_fails(
        write_file(tmp_path, save_dicom(tmp_path, build_opt()).read_bytes()[:-10]), "cut short"
    )
    assert_fails(save_dicom(tmp_path, build_opt(PixelData=None)), "no pixels")


def test_unsupported_syntax_is_named_in_reason(tmp_path):
    scan = build_opt(PixelData=encapsulate([b"video!"]))
    scan.file_meta.TransferSyntaxUID = uid.MPEG2MPML
    assert_fails(save_dicom(tmp_path, scan), "MPEG2")
