"""The SOP classes that Maculink accepts, and the transfer syntaxes it negotiates for them."""

from collections.abc import Sequence

from pydicom import uid

from maculink.dicom.transfer_syntaxes import LOSSLESS_SYNTAXES, LOSSY_SYNTAXES

IMAGE_CLASSES = (
    uid.OphthalmicTomographyImageStorage,
    uid.OphthalmicPhotography8BitImageStorage,
    uid.OphthalmicPhotography16BitImageStorage,
    uid.VLPhotographicImageStorage,
)
SECONDARY_CAPTURE_CLASSES = (
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleByteSecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage,
    uid.MultiFrameTrueColorSecondaryCaptureImageStorage,
)


def is_storage_class(sop_class: uid.UID) -> bool:
    """Return whether `sop_class` is a storage class. An unknown UID counts as a private one."""
    keyword = sop_class.keyword
    return not keyword or ("Storage" in keyword and not keyword.startswith("StorageCommitment"))


def is_decoded_class(sop_class: str, secondary_capture: bool) -> bool:
    """Return whether `sop_class` is graded, given the sender's `secondary_capture` setting."""
    return sop_class in IMAGE_CLASSES or (
        secondary_capture and sop_class in SECONDARY_CAPTURE_CLASSES
    )


def select_transfer_syntaxes(
    sop_class: str, proposed: Sequence[uid.UID], secondary_capture: bool
) -> list[uid.UID]:
    """Return the acceptable syntaxes among `proposed`, in order of preference."""
    decodable = _filter_decodable_syntaxes(proposed)
    if is_decoded_class(sop_class, secondary_capture):
        return decodable
    # Rejecting a presentation context would fail the sender's whole job, so any syntax is
    # accepted. A Secondary Capture may be a converted OCT, so a decodable one is preferred.
    return [*(decodable if sop_class in SECONDARY_CAPTURE_CLASSES else ()), *proposed]


def _filter_decodable_syntaxes(proposed: Sequence[uid.UID]) -> list[uid.UID]:
    """Order lossless before lossy, and otherwise as proposed, to avoid transcoding."""
    return [
        syntax
        for supported in (LOSSLESS_SYNTAXES, LOSSY_SYNTAXES)
        for syntax in proposed
        if syntax in supported
    ]
