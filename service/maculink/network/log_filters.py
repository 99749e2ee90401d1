"""Suppresses pydicom's and pynetdicom's logs and warnings, which quote patient data."""

from pynetdicom import _config

from maculink.logging_config import suppress_library_logs


def suppress_dicom_library_logs() -> None:
    """Apply to the whole process. Maculink logs failures itself, without attribute values."""
    _config.LOG_HANDLER_LEVEL = "none"
    _config.LOG_REQUEST_IDENTIFIERS = _config.LOG_RESPONSE_IDENTIFIERS = False
    suppress_library_logs()
