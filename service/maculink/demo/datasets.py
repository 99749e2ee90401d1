"""Builders of DICOM datasets with the layout that a Spectralis or a fundus camera sends."""

import copy
import io
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate

from maculink.demo.scan_patterns import MM_PER_PIXEL, build_raster_lines
from maculink.domain.identity import PatientIdentity, StudyIdentity
from maculink.domain.results import Eye, ScanLine
from maculink_models.arrays import Pixels

AXIAL_MM = 0.003872
SAMPLE_PATIENT = PatientIdentity("SAMPLE-1", "HEYEX", "Sample^Anna", "19450302", "F")


def create_study(
    patient: PatientIdentity = SAMPLE_PATIENT, date: str = "20260112"
) -> StudyIdentity:
    """Return the identity of a study with a new UID."""
    return StudyIdentity(uid.generate_uid(), patient, date, "093000", study_id="no id")


def build_spectralis_opt(
    bscans: Pixels,
    study: StudyIdentity,
    eye: Eye | None = Eye.RIGHT,
    *,
    lines: Sequence[ScanLine] | None = None,
    width_mm: float = 5.9,
    localizer: Dataset | None = None,
) -> Dataset:
    """Return one multi-frame OPT instance of `bscans` (n, rows, columns).

    `lines` defaults to a square raster. If it is empty, the frames have no locations.
    """
    bscans = bscans.reshape(-1, *bscans.shape[-2:])
    count, _, columns = bscans.shape
    lines = build_raster_lines(count, width_mm) if lines is None else lines
    opt = _build_spectralis_instance(
        uid.OphthalmicTomographyImageStorage, "OPT", study, eye, bscans
    )
    opt.ImageType = ["ORIGINAL", "PRIMARY"]
    # As on the device, and as PS3.3 C.8.17.7 requires: a concatenation of one instance.
    opt.ConcatenationUID = opt.SeriesInstanceUID
    opt.InConcatenationNumber = opt.InConcatenationTotalNumber = 1
    opt.ConcatenationFrameOffsetNumber = 0
    opt.SeriesDescription = "Volume IR" if count > 1 else "Section IR"
    opt.AcquisitionDeviceTypeCodeSequence = [_build_code("A-00FBE", "Optical Coherence Tomography")]
    reference = {
        "ReferencedSOPClassUID": uid.OphthalmicPhotography8BitImageStorage,
        "ReferencedSOPInstanceUID": localizer.SOPInstanceUID if localizer else uid.generate_uid(),
    }
    shared = _build_item(
        PixelMeasuresSequence=[_build_item(PixelSpacing=[AXIAL_MM, round(width_mm / columns, 6)])],
        ReferencedImageSequence=[_build_item(**reference)],
    )
    if eye:
        shared.FrameAnatomySequence = [_build_item(FrameLaterality=eye.value)]
    opt.SharedFunctionalGroupsSequence = [shared]
    opt.PerFrameFunctionalGroupsSequence = [
        _build_item(
            FrameContentSequence=[_build_item(StackID="1", InStackPositionNumber=index + 1)]
        )
        for index in range(count)
    ]
    for frame, line in zip(opt.PerFrameFunctionalGroupsSequence, lines, strict=bool(lines)):
        frame.OphthalmicFrameLocationSequence = [
            _build_item(
                **reference,
                ReferenceCoordinates=[*line.start, *line.end],
                OphthalmicImageOrientation="LINEAR",
            )
        ]
    return opt


def split_into_instances(opt: Dataset) -> list[Dataset]:
    """Return `opt` as a converter writes it: one series, with one instance for each frame."""
    frame_bytes = opt.Rows * opt.Columns
    template = copy.deepcopy(opt)
    del template.PerFrameFunctionalGroupsSequence, template.PixelData
    instances = []
    for index, groups in enumerate(opt.PerFrameFunctionalGroupsSequence):
        instance = copy.deepcopy(template)
        instance.SOPInstanceUID = instance.file_meta.MediaStorageSOPInstanceUID = uid.generate_uid()
        instance.InstanceNumber, instance.NumberOfFrames = index + 1, 1
        instance.PerFrameFunctionalGroupsSequence = [copy.deepcopy(groups)]
        instance.add_new(
            "PixelData", "OB", opt.PixelData[index * frame_bytes : (index + 1) * frame_bytes]
        )
        instances.append(instance)
    return instances


def build_spectralis_localizer(
    pixels: Pixels, study: StudyIdentity, eye: Eye | None = Eye.RIGHT
) -> Dataset:
    """Return the infrared localizer of a scan. As on the device, no attribute marks it as one."""
    localizer = _build_spectralis_instance(
        uid.OphthalmicPhotography8BitImageStorage, "OP", study, eye, pixels[np.newaxis]
    )
    localizer.ImageType = ["ORIGINAL", "PRIMARY", "", "RED"]
    localizer.SeriesDescription = "Volume IR"
    localizer.AcquisitionDeviceTypeCodeSequence = [
        _build_code("A-00E8A", "Scanning Laser Ophthalmoscope")
    ]
    localizer.PixelSpacing = [round(MM_PER_PIXEL, 6)] * 2
    localizer.HorizontalFieldOfView = 30.0
    return localizer


def build_photograph(
    rgb: Pixels, study: StudyIdentity, eye: Eye | None = Eye.RIGHT, *, lossless: bool = False
) -> Dataset:
    """Return a color photograph in JPEG Baseline (YBR_FULL_422), or uncompressed if `lossless`."""
    photo = _build_instance(uid.OphthalmicPhotography8BitImageStorage, "OP", study, eye)
    photo.Manufacturer, photo.ManufacturerModelName = "Sample Optics", "Fundus camera"
    photo.ImageType = ["ORIGINAL", "PRIMARY", "", "COLOR"]
    photo.AcquisitionDeviceTypeCodeSequence = [_build_code("R-1021A", "Fundus Camera")]
    photo.HorizontalFieldOfView = 45.0
    photo.set_pixel_data(rgb, "RGB", 8, generate_instance_uid=False)
    photo.NumberOfFrames = 1
    if not lossless:
        stream = io.BytesIO()
        Image.fromarray(rgb).save(stream, "JPEG", quality=95, subsampling="4:2:2")
        photo.PixelData = encapsulate([stream.getvalue()])
        photo["PixelData"].is_undefined_length = True
        photo.PhotometricInterpretation = "YBR_FULL_422"
        photo.LossyImageCompression = "01"
        photo.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    return photo


def save_dataset(dataset: Dataset, path: Path) -> Path:
    """Write `dataset` to `path` as a Part 10 file, and return `path`."""
    dataset.save_as(path, enforce_file_format=True)
    return path


def _build_spectralis_instance(
    sop_class: str, modality: str, study: StudyIdentity, eye: Eye | None, frames: Pixels
) -> Dataset:
    instance = _build_instance(sop_class, modality, study, eye)
    instance.Manufacturer, instance.ManufacturerModelName = "Heidelberg Engineering", "Spectralis"
    instance.set_pixel_data(frames, "MONOCHROME2", 8, generate_instance_uid=False)
    instance.NumberOfFrames = len(frames)
    # Real exports embed the device's own record here, and it repeats the patient's name.
    embedded = instance.private_block(0x0051, "Sample E2E", create=True)
    embedded.add_new(0x01, "OB", study.patient.name.encode("utf-16-le"))
    return instance


def _build_instance(
    sop_class: str, modality: str, study: StudyIdentity, eye: Eye | None
) -> Dataset:
    patient = study.patient
    is_latin = all(ord(character) < 256 for character in str(astuple(study)))
    instance = _build_item(
        SpecificCharacterSet="ISO_IR 100" if is_latin else "ISO_IR 192",
        SOPClassUID=sop_class,
        SOPInstanceUID=uid.generate_uid(),
        StudyInstanceUID=study.study_instance_uid,
        StudyDate=study.date,
        StudyTime=study.time,
        StudyID=study.study_id,
        StudyDescription=study.description,
        AccessionNumber=study.accession_number,
        ReferringPhysicianName=study.referring_physician,
        PatientID=patient.id,
        IssuerOfPatientID=patient.issuer,
        PatientName=patient.name,
        PatientBirthDate=patient.birth_date,
        PatientSex=patient.sex,
        Modality=modality,
        SeriesInstanceUID=uid.generate_uid(),
        SeriesNumber=1,
        InstanceNumber=1,
        AnatomicRegionSequence=[_build_code("T-AA610", "Retina")],
        BurnedInAnnotation="NO",
    )
    if study.timezone_offset:
        instance.TimezoneOffsetFromUTC = study.timezone_offset
    if eye:
        instance.ImageLaterality = eye.value
    instance.file_meta = FileMetaDataset()
    instance.file_meta.MediaStorageSOPClassUID = instance.SOPClassUID
    instance.file_meta.MediaStorageSOPInstanceUID = instance.SOPInstanceUID
    instance.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return instance


def _build_code(value: str, meaning: str) -> Dataset:
    return _build_item(CodeValue=value, CodingSchemeDesignator="SRT", CodeMeaning=meaning)


def _build_item(**attributes: Any) -> Dataset:
    item = Dataset()
    for keyword, value in attributes.items():
        setattr(item, keyword, value)
    return item
