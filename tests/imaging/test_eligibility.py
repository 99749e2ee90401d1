import numpy as np
import pytest
from pydicom import uid

from maculink.demo import datasets
from maculink.demo.scan_patterns import build_raster_lines
from maculink.domain.results import Eye, GradeStatus
from maculink.imaging.loader import LoadedImage, load_image
from maculink_models.types import Kind, PixelSpacing
from tests.imaging.factories import (
    STUDY,
    build_code,
    build_item,
    build_opt,
    build_photo,
    generate_bscans,
    load_rgb_pixels,
    replace_samples,
    save_dicom,
    set_attributes,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")

CAPTURE = uid.SecondaryCaptureImageStorage


@pytest.fixture
def load_dataset(tmp_path):
    return lambda dataset, **options: load_image(save_dicom(tmp_path, dataset), **options)


def get_shared_group(scan):
    return scan.SharedFunctionalGroupsSequence[0]


def build_opt_with_spacing(spacing, **attributes):
    scan = build_opt(**attributes)
    get_shared_group(scan).PixelMeasuresSequence = (
        [build_item(PixelSpacing=spacing)] if spacing else []
    )
    return scan


def assert_skipped(rejection, expected_reason):
    assert rejection.status is GradeStatus.SKIPPED
    assert expected_reason in rejection.reason


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"Modality": "OCT"},
        {"Modality": "OCT", "SOPClassUID": uid.MultiFrameGrayscaleByteSecondaryCaptureImageStorage},
        {"Manufacturer": "HEIDELBERG ENGINEERING", "ManufacturerModelName": "SPECTRALIS"},
        {"StudyDescription": "Anterior segment, MColor montage", "SeriesNumber": "", "StudyID": ""},
    ],
    ids=str,
)
def test_spectralis_export_variants_are_loaded(load_dataset, attributes):
    metadata = load_dataset(build_opt(**attributes)).metadata
    assert (metadata.kind, metadata.eye, metadata.frames) == (Kind.OCT, Eye.RIGHT, 3)
    assert metadata.lines == build_raster_lines(3)
    assert metadata.pixel_digest


def test_localizer_is_skipped_with_laterality(load_dataset):
    localizer = datasets.build_spectralis_localizer(generate_bscans()[0], STUDY, Eye.LEFT)
    rejection = load_dataset(localizer)
    assert_skipped(rejection, "localizer")
    assert (rejection.metadata.eye, rejection.metadata.kind) == (Eye.LEFT, None)
    assert rejection.metadata.pixel_digest
    scan = datasets.build_spectralis_opt(generate_bscans(), STUDY, localizer=localizer)
    assert load_dataset(scan).metadata.localizer_uid == localizer.SOPInstanceUID
    del scan.PerFrameFunctionalGroupsSequence
    assert load_dataset(scan).metadata.localizer_uid == localizer.SOPInstanceUID


@pytest.mark.parametrize(
    ("sop_class", "name"),
    [
        (uid.RawDataStorage, "Raw Data"),
        (uid.EncapsulatedPDFStorage, "Encapsulated PDF"),
        ("1.3.6.1.4.1.33437.11.10.240.10", "private or unknown"),
        (uid.OphthalmicOpticalCoherenceTomographyEnFaceImageStorage, "En Face"),
        (uid.OphthalmicOpticalCoherenceTomographyBscanVolumeAnalysisStorage, "Analysis"),
        (uid.IntravascularOpticalCoherenceTomographyImageStorageForPresentation, "Intravascular"),
        (uid.CTImageStorage, "CT Image"),
    ],
)
def test_other_classes_are_skipped_by_name(load_dataset, sop_class, name):
    assert_skipped(load_dataset(build_opt(SOPClassUID=sop_class, PixelData=None)), name)


def test_spacing_precedence_is_frame_shared_top_level(load_dataset):
    scan = build_opt_with_spacing([0.00387, 0.02], PixelSpacing=[0.00387, 0.03])
    frame = scan.PerFrameFunctionalGroupsSequence[0]
    frame.PixelMeasuresSequence = [build_item(PixelSpacing=[0.00387, 0.01])]
    assert load_dataset(scan).metadata.spacing.lateral_mm == 0.01
    frame.PixelMeasuresSequence = [build_item(PixelSpacing=[0, 0])]
    assert load_dataset(scan).metadata.spacing.lateral_mm == 0.02
    del get_shared_group(scan).PixelMeasuresSequence
    assert load_dataset(scan).metadata.spacing.lateral_mm == 0.03


@pytest.mark.parametrize("lateral_mm", [0.0116, 0.0058])
def test_swapped_spacing_is_corrected(load_dataset, lateral_mm):
    for pair in ([0.00387, lateral_mm], [lateral_mm, 0.00387]):
        assert load_dataset(build_opt_with_spacing(pair)).metadata.spacing == PixelSpacing(
            0.00387, lateral_mm
        )


@pytest.mark.parametrize("pair", [None, [1, 1], [3.87, 11.6]], ids=["none", "placeholder", "µm"])
def test_missing_spacing_sets_scale_assumed(load_dataset, pair):
    metadata = load_dataset(build_opt_with_spacing(pair)).metadata
    assert metadata.scale_assumed
    assert metadata.spacing.lateral_mm * metadata.columns == pytest.approx(5.9)


@pytest.mark.parametrize(
    ("image", "frame", "series", "eye"),
    [
        ("L", None, None, Eye.LEFT),
        (None, "L", None, Eye.LEFT),
        (None, None, "L", Eye.LEFT),
        ("OD", "R", "", Eye.RIGHT),
        ("OS", "os", None, Eye.LEFT),
        ("R", "L", None, None),
        ("R", "R", "L", None),
        ("B", None, None, None),
        ("R", "B", None, None),
        (None, None, None, None),
    ],
)
def test_laterality_requires_agreement(load_dataset, image, frame, series, eye):
    scan = build_opt(ImageLaterality=image, Laterality=series)
    set_attributes(get_shared_group(scan).FrameAnatomySequence[0], FrameLaterality=frame)
    assert load_dataset(scan).metadata.eye is eye


def test_conflicting_frame_laterality_gives_unknown_eye(load_dataset):
    scan = build_opt()
    scan.PerFrameFunctionalGroupsSequence[2].FrameAnatomySequence = [
        build_item(FrameLaterality="L")
    ]
    assert load_dataset(scan).metadata.eye is None


@pytest.mark.parametrize("coordinates", [None, [1.0, 2.0], [5.0] * 4, [float("nan")] * 4])
def test_invalid_frame_location_drops_scan_lines(load_dataset, coordinates):
    scan = build_opt()
    location = scan.PerFrameFunctionalGroupsSequence[1].OphthalmicFrameLocationSequence[0]
    set_attributes(location, ReferenceCoordinates=coordinates)
    image = load_dataset(scan)
    assert (len(image.pixels), image.metadata.lines) == (3, ())


def test_nonlinear_frame_skips_scan(load_dataset):
    scan = build_opt()
    location = scan.PerFrameFunctionalGroupsSequence[2].OphthalmicFrameLocationSequence[0]
    location.OphthalmicImageOrientation = "NONLINEAR"
    assert_skipped(load_dataset(scan), "circle")


def test_anterior_segment_is_skipped(load_dataset):
    assert_skipped(load_dataset(build_opt(ManufacturerModelName="Anterion")), "anterior segment")
    assert_skipped(load_dataset(build_opt_with_spacing([0.007, 0.0116])), "axial scale")
    assert_skipped(
        load_dataset(build_opt(AnatomicRegionSequence=[build_code("T-AA200", "Cornea")])),
        "anterior",
    )


def test_other_manufacturer_scale_is_accepted(load_dataset):
    other = {"Manufacturer": "Carl Zeiss Meditec", "ManufacturerModelName": "CIRRUS"}
    assert isinstance(load_dataset(build_opt_with_spacing([0.00196, 0.0117], **other)), LoadedImage)


def test_false_color_oct_is_ungradable(load_dataset):
    rejection = load_dataset(
        build_photo(SOPClassUID=uid.OphthalmicTomographyImageStorage, Modality="OPT")
    )
    assert (rejection.status, rejection.metadata.kind) == (GradeStatus.UNGRADABLE, Kind.OCT)


LASER = [build_code("A-00E8A", "Scanning Laser Ophthalmoscope")]
CAMERAS = {
    "Canon": {
        "SOPClassUID": uid.VLPhotographicImageStorage,
        "ImageType": "ORIGINAL",
        "ImageLaterality": None,
        "Laterality": "R",
        "SpecificCharacterSet": "GB18030",
    },
    "Topcon": {"PixelSpacing": [0, 0], "ImageType": None, "ContrastBolusAgentSequence": []},
    "Eidon": {
        "ManufacturerModelName": "Eidon",
        "HorizontalFieldOfView": 60,
        "AcquisitionDeviceTypeCodeSequence": LASER,
    },
    "16 bit class": {"SOPClassUID": uid.OphthalmicPhotography16BitImageStorage},
}


@pytest.mark.parametrize("attributes", CAMERAS.values(), ids=CAMERAS)
def test_camera_variants_are_loaded(load_dataset, attributes):
    image = load_dataset(build_photo(**attributes))
    assert (image.metadata.kind, image.metadata.eye) == (Kind.FUNDUS, Eye.RIGHT)
    assert np.array_equal(image.pixels[0], load_rgb_pixels())


@pytest.mark.parametrize(
    ("attributes", "expected_reason"),
    [
        *(
            ({"ImageType": ["ORIGINAL", "PRIMARY", "", image_type]}, f"type is {image_type}")
            for image_type in ("REDFREE", "RED", "BLUE", "FA", "ICG", "FAFGREEN", "FAFBLUE", "IR")
        ),
        ({"ContrastBolusAgentSequence": [build_code("C-B02CC", "Fluorescein")]}, "contrast agent"),
        ({"ContrastBolusAgent": "Fluorescein"}, "contrast agent"),
        ({"AcquisitionDeviceTypeCodeSequence": LASER}, "scanning-laser"),
        ({"SeriesDescription": "Volume MColor"}, "scanning-laser"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "", "OPTOMAPPLUS RG"]}, "ultra-widefield"),
        ({"SamplesPerPixelUsed": 2}, "ultra-widefield"),
        ({"ImageType": ["DERIVED", "PRIMARY", "MONTAGE"]}, "montage"),
        ({"SeriesDescription": "Mosaic"}, "montage"),
        ({"HorizontalFieldOfView": 200}, "wider than"),
        (
            {"AnatomicRegionSequence": [build_code("T-AA050", "Anterior chamber")]},
            "front of the eye",
        ),
        ({"SOPClassUID": uid.VLPhotographicImageStorage, "Modality": "XC"}, "VL Photographic"),
    ],
)
def test_non_color_photographs_are_skipped(load_dataset, attributes, expected_reason):
    rejection = load_dataset(build_photo(**attributes))
    assert_skipped(rejection, expected_reason)
    assert rejection.metadata.eye is Eye.RIGHT


@pytest.mark.parametrize("lossless", [True, False])
def test_gray_rgb_is_skipped(load_dataset, lossless):
    assert_skipped(
        load_dataset(build_photo(load_rgb_pixels()[..., [1, 1, 1]].copy(), lossless)), "grey"
    )


def test_black_photograph_is_loaded(load_dataset):
    assert load_dataset(build_photo(load_rgb_pixels() * 0)).metadata.kind is Kind.FUNDUS


def test_secondary_capture_requires_sender_setting(load_dataset):
    photograph = build_photo(SOPClassUID=CAPTURE)
    assert_skipped(load_dataset(photograph), "Secondary Capture")
    assert load_dataset(photograph, secondary_capture=True).metadata.kind is Kind.FUNDUS


def test_oct_report_screenshot_is_skipped(load_dataset):
    assert_skipped(
        load_dataset(build_opt_with_spacing(None, SOPClassUID=CAPTURE)), "Secondary Capture"
    )


def test_multiframe_photograph_is_ungradable(load_dataset):
    pair = replace_samples(
        build_photo(), np.stack([load_rgb_pixels(), load_rgb_pixels()]), NumberOfFrames=2
    )
    assert load_dataset(pair).status is GradeStatus.UNGRADABLE


@pytest.mark.parametrize("code_value", ["128284", "128285", "128286", "128287"])
def test_circle_scan_pattern_type_is_skipped(load_dataset, code_value):
    scan = build_opt(ScanPatternTypeCodeSequence=[build_code(code_value, "")])
    assert_skipped(load_dataset(scan), "circle")


@pytest.mark.parametrize(
    ("code_value", "meaning"), [("81016008", "Papille"), ("T-AA630", ""), ("1", "Optic nerve head")]
)
@pytest.mark.parametrize("is_in_frame_anatomy", [False, True])
def test_optic_nerve_head_region_is_skipped(load_dataset, code_value, meaning, is_in_frame_anatomy):
    scan = build_opt()
    container = get_shared_group(scan).FrameAnatomySequence[0] if is_in_frame_anatomy else scan
    container.AnatomicRegionSequence = [build_code(code_value, meaning)]
    rejection = load_dataset(scan)
    assert_skipped(rejection, "optic disc")
    assert (rejection.metadata.kind, rejection.metadata.eye) == (Kind.OCT, Eye.RIGHT)


@pytest.mark.parametrize(
    ("protocol", "is_skipped"),
    [
        ("Macular Cube 512x128", False),
        ("HD 5 Line Raster", False),
        ("Wide: Macula + Disc", False),
        ("Optic Disc Cube 200x200", True),
        ("ONH Angiography 4.5x4.5 mm", True),
        ("Anterior Segment 5 Line Raster", True),
    ],
)
def test_cirrus_protocol_decides_eligibility(load_dataset, protocol, is_skipped):
    device = {"Manufacturer": "Carl Zeiss Meditec", "ManufacturerModelName": "CIRRUS HD-OCT 5000"}
    scan = build_opt_with_spacing([0.00195, 0.0117], SeriesDescription=protocol, **device)
    assert isinstance(load_dataset(scan), LoadedImage) is not is_skipped


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ([0.0117, 0.00195], PixelSpacing(0.00195, 0.0117)),
        ([0.0053, 0.0039], PixelSpacing(0.0053, 0.0039)),
        ([0.015, 0.015], None),
        ([0.002, 0.002], None),
    ],
)
def test_other_manufacturer_spacing_is_corrected_or_distrusted(load_dataset, stated, expected):
    scan = build_opt_with_spacing(stated, Manufacturer="Optovue", ManufacturerModelName="")
    metadata = load_dataset(scan).metadata
    assert (None if metadata.scale_assumed else metadata.spacing) == expected


def test_skipped_oct_keeps_its_kind(load_dataset):
    for scan in (
        build_opt_with_spacing(None, SOPClassUID=CAPTURE),
        build_opt_with_spacing([0.0035, 0.0116]),
        build_opt(SOPClassUID=uid.RawDataStorage, PixelData=None),
    ):
        for secondary_capture in (False, True):
            rejection = load_dataset(scan, secondary_capture=secondary_capture)
            assert (rejection.status, rejection.metadata.kind) == (GradeStatus.SKIPPED, Kind.OCT)


def test_opt_class_with_modality_op_is_photograph_or_localizer(load_dataset):
    attributes = {"SOPClassUID": uid.OphthalmicTomographyImageStorage, "Modality": "OP"}
    photograph = replace_samples(build_photo(**attributes), load_rgb_pixels().astype(np.uint16))
    image = load_dataset(photograph)
    assert image.metadata.kind is Kind.FUNDUS
    assert np.array_equal(image.pixels[0], load_rgb_pixels())
    assert_skipped(load_dataset(build_opt(generate_bscans()[0], **attributes)), "localizer")


def test_concatenation_of_one_declares_no_instance_count(load_dataset):
    metadata = load_dataset(build_opt()).metadata
    assert (metadata.concatenation_uid, metadata.scan_instances) == ("", None)
    assert load_dataset(build_opt(ImagesInAcquisition=49)).metadata.scan_instances == 49
    assert load_dataset(build_opt(InConcatenationTotalNumber=2)).metadata.concatenation_uid


def test_optovue_spacing_from_oct_converter_is_distrusted(load_dataset):
    header = {"Manufacturer": "Optovue", "ManufacturerModelName": "", "ImageType": "DERIVED"}
    assert load_dataset(build_opt_with_spacing([0.0094, 0.0098], **header)).metadata.scale_assumed
