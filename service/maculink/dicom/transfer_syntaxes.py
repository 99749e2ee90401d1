"""The transfer syntaxes that Maculink decodes."""

from pydicom import uid

LOSSLESS_SYNTAXES = (
    uid.ExplicitVRLittleEndian,
    uid.JPEGLosslessSV1,
    uid.JPEGLossless,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.RLELossless,
    uid.DeflatedExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
)
LOSSY_SYNTAXES = (
    uid.JPEGBaseline8Bit,
    uid.JPEGExtended12Bit,
    uid.JPEGLSNearLossless,
    uid.JPEG2000,
)
TRANSFER_SYNTAXES = LOSSLESS_SYNTAXES + LOSSY_SYNTAXES
"""In order of preference, so that a lossless syntax is negotiated whenever one is proposed."""
