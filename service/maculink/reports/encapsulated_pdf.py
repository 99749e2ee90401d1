"""A PDF as a DICOM Encapsulated PDF object (PS3.3 section A.45.1), and back."""

import io
from collections.abc import Iterable

from pydicom import Dataset, dcmread, uid

from maculink.dicom.equipment import MANUFACTURER
from maculink.domain.results import InstanceMetadata
from maculink.reports import sr_codes
from maculink.reports.sequence_encoding import encode_code_sequence, set_sequence
from maculink.reports.sop_instance import create_instance, encode_reference, list_sop_references
from maculink.reports.types import ReportContext


def build_encapsulated_pdf(
    context: ReportContext,
    series_index: int,
    title: str,
    pdf: bytes,
    sources: Iterable[InstanceMetadata] = (),
    *,
    is_verified: bool = False,
) -> Dataset:
    """Return `pdf` as an object. `title` is the urgency, or "Retracted"."""
    sop_class = uid.EncapsulatedPDFStorage
    dataset = create_instance(context, sop_class, "DOC", series_index, f"PDF: {title}")
    dataset.ConversionType = "WSD"
    dataset.BurnedInAnnotation = "YES"
    dataset.AcquisitionDateTime = ""
    dataset.DocumentTitle = f"{MANUFACTURER} report: {title}"
    dataset.VerificationFlag = "VERIFIED" if is_verified else "UNVERIFIED"
    set_sequence(dataset, "ConceptNameCodeSequence", encode_code_sequence(sr_codes.IMAGING_REPORT))
    if references := list_sop_references(sources):
        set_sequence(dataset, "SourceInstanceSequence", map(encode_reference, references))
    dataset.MIMETypeOfEncapsulatedDocument = "application/pdf"
    dataset.EncapsulatedDocument, dataset.EncapsulatedDocumentLength = pdf, len(pdf)
    return dataset


def extract_pdf(content: bytes) -> bytes:
    """Return the PDF in a Part 10 file of the role `pdf`, without DICOM's padding byte."""
    dataset = dcmread(io.BytesIO(content))
    return bytes(dataset.EncapsulatedDocument[: dataset.EncapsulatedDocumentLength])
