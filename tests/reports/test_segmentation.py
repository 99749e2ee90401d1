"""The DICOM Segmentation, read back with highdicom."""

import io
from dataclasses import replace

import highdicom
import numpy as np
import pytest

from maculink.domain.results import BScan
from maculink_models.arrays import SEGMENTATION_KEY, resize_mask
from tests.reports.factories import ABSENT, BSCAN_SHAPE, make_fluid_mask, select_files


def read_segmentation(study):
    return highdicom.seg.segread(io.BytesIO(study.build_file("segmentation").content))


def change_metadata(study, **changes):
    scan = study.acquisitions[-1]
    instance = replace(scan.instances[0], source=replace(scan.metadata, **changes))
    bscans = tuple(replace(bscan, instance=instance) for bscan in scan.bscans)
    return study.replace_last(instances=(instance,), bscans=bscans)


@pytest.mark.parametrize("shape", [BSCAN_SHAPE, (495, 511)])
def test_frames_equal_masks_at_source_size(study, shape):
    study.add_measured_scan(wet=[3, 20, 21, 48])
    scan = change_metadata(study, rows=shape[0], columns=shape[1])
    study.replace_last(bscans=scan.bscans[::-1])
    masks = study.heatmaps[scan.instances[0].key][SEGMENTATION_KEY]
    masks[20] = np.where(masks[20] == 2, 0, masks[20])[::-1]
    segmentation = read_segmentation(study)
    labels = segmentation.get_pixels_by_source_frame(
        scan.metadata.sop_instance_uid, [4, 21, 22, 49], combine_segments=True
    )
    assert np.array_equal(labels, resize_mask(masks[[3, 20, 21, 48]], shape))
    assert segmentation.NumberOfFrames == 11
    descriptions = map(segmentation.get_segment_description, (1, 2, 3))
    assert [segment.segment_label for segment in descriptions] == ["IRF", "SRF", "PED"]


def test_single_frame_sources_are_referenced_by_instance(study):
    instances = [study.add_measured_scan(count=1, wet=[0]).instances[0] for _ in range(3)]
    del study.acquisitions[:-1]
    study.replace_last(instances=tuple(instances), bscans=tuple(BScan(i, 0) for i in instances))
    source_uids = [instance.source.sop_instance_uid for instance in instances]
    labels = read_segmentation(study).get_pixels_by_source_instance(
        source_uids, combine_segments=True
    )
    assert np.array_equal(labels, [resize_mask(make_fluid_mask(), BSCAN_SHAPE)] * 3)


def test_only_ped_is_segmented_if_fluid_is_not_found(study):
    study.add_measured_scan(wet=[24], fluid=ABSENT)
    (frame,) = read_segmentation(study).PerFrameFunctionalGroupsSequence
    assert frame.SegmentIdentificationSequence[0].ReferencedSegmentNumber == 3


def test_no_segmentation_without_masks_fluid_or_valid_uid(study):
    study.add_scan(wet=[24])
    study.add_measured_scan()
    study.add_measured_scan(wet=[24])
    change_metadata(study, sop_instance_uid="1.02.x")
    assert select_files(study.build_report(), "segmentation") == []
