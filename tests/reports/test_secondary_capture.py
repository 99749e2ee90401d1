"""Secondary Capture, and its split into single frames for an archive that accepts no other."""

import numpy as np
from pydicom import uid

from maculink.reports.secondary_capture import split_into_single_frames
from maculink.reports.sop_instance import encode_report_file
from tests.reports.factories import PATIENT, StudyBuilder, read_dataset


def build_heatmap(wet):
    study = StudyBuilder()
    scan = study.add_scan(wet=wet)
    return study.build_file("heatmap"), scan.metadata


def split_file(file):
    frames = split_into_single_frames(read_dataset(file))
    return [encode_report_file("heatmap", frame) for frame in frames]


def test_capture_is_rgb_and_references_source():
    file, source = build_heatmap([22, 23, 24])
    capture = read_dataset(file)
    assert capture.SOPClassUID == uid.MultiFrameTrueColorSecondaryCaptureImageStorage
    assert (capture.PhotometricInterpretation, capture.BurnedInAnnotation) == ("RGB", "YES")
    assert capture.pixel_array.shape == (3, capture.Rows, capture.Columns, 3)
    assert capture[capture.FrameIncrementPointer].value == [1, 2, 3]
    (reference,) = capture.SourceImageSequence
    assert reference.ReferencedSOPInstanceUID == source.sop_instance_uid


def test_single_page_uses_single_frame_class():
    capture = read_dataset(build_heatmap([24])[0])
    assert capture.SOPClassUID == uid.SecondaryCaptureImageStorage
    assert "FrameIncrementPointer" not in capture
    assert split_into_single_frames(capture) == [capture]


def test_split_preserves_pixels_patient_and_series():
    file, _ = build_heatmap([3, 23, 40])
    parent = read_dataset(file)
    encoded = [encode_report_file("heatmap", frame) for frame in split_into_single_frames(parent)]
    frames = list(map(read_dataset, encoded))
    assert np.array_equal([frame.pixel_array for frame in frames], parent.pixel_array)
    assert [frame.InstanceNumber for frame in frames] == [1, 2, 3]
    assert len({dataset.SOPInstanceUID for dataset in (parent, *frames)}) == 4
    for frame in frames:
        assert frame.SOPClassUID == uid.SecondaryCaptureImageStorage
        assert frame.SeriesInstanceUID == parent.SeriesInstanceUID
        assert (frame.PatientName, frame.IssuerOfPatientID) == (PATIENT.name, PATIENT.issuer)
    assert encode_report_file("heatmap", parent).content == file.content


def test_split_is_deterministic_for_one_file_only():
    file, other_file = build_heatmap([23, 24])[0], build_heatmap([23, 24])[0]
    assert split_file(file) == split_file(file)
    first, other = (split_file(f)[0].reference for f in (file, other_file))
    assert first.sop_instance_uid != other.sop_instance_uid
