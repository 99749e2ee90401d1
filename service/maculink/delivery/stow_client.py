"""Sending reports by DICOMweb STOW-RS (PS3.18 section 10.5), one object per request."""

import hashlib
from http import HTTPStatus
from io import BytesIO

import httpx
from pydicom import Dataset

from maculink.config.settings import Destination
from maculink.delivery.base import (
    DestinationUnavailableError,
    TransientDeliveryError,
    UnsupportedClassError,
)
from maculink.delivery.dicom_client import DicomDeliveryClient, raise_for_failure
from maculink.delivery.http_client import HttpEndpoint, HttpResponse
from maculink.network.status import DimseStatus

_DICOM_JSON, _DICOM_XML = "application/dicom+json", "application/dicom+xml"


class StowClient(DicomDeliveryClient):
    def __init__(self, destination: Destination) -> None:
        url = httpx.URL(str(destination.url))
        base_path = url.path.rstrip("/").removesuffix("/studies")
        self._endpoint = HttpEndpoint(destination, url.copy_with(path=f"{base_path}/studies"))
        self._token = destination.token.get_secret_value().strip() if destination.token else ""

    def connect(self) -> None:
        if not (self._token.isascii() and self._token.isprintable()):
            raise DestinationUnavailableError(
                "The token contains characters that are invalid in an HTTP header. Copy it again."
            )

    def close(self) -> None:
        self._endpoint.close()

    def check(self) -> str:
        """Send a request with no parts, which tests the URL and the token."""
        self.connect()
        response = self._post_files()
        if response.status < 300:
            self._require_dicomweb(response)
        return f"{self._endpoint} responded to an empty STOW-RS request (HTTP {response.status})."

    def _store_dataset(self, dataset: Dataset) -> None:
        dataset.save_as(file := BytesIO())
        response, class_name = self._post_files(file.getvalue()), dataset.SOPClassUID.name
        results = _parse_results(response) or Dataset()
        if failures := results.get("FailedSOPSequence") or results.get("OtherFailuresSequence"):
            failure_reason = failures[0].get("FailureReason") or DimseStatus.CANNOT_UNDERSTAND
            raise_for_failure(failure_reason, class_name)
            return
        if response.status == HTTPStatus.UNSUPPORTED_MEDIA_TYPE:
            raise UnsupportedClassError(f"{self._endpoint} refused {class_name} (HTTP 415).")
        self._endpoint.raise_for_status(response, class_name)
        stored = results.get("ReferencedSOPSequence") or ()
        if any(item.get("ReferencedSOPInstanceUID") == dataset.SOPInstanceUID for item in stored):
            return
        self._require_dicomweb(response)  # a proxy's login page also has status 200
        if response.status != 200 or not _is_status_only(response):
            raise TransientDeliveryError(
                f"{self._endpoint} did not confirm {class_name} (HTTP {response.status})."
            )

    def _post_files(self, *files: bytes) -> HttpResponse:
        # A file cannot contain its own digest, and a retry produces an identical request.
        boundary = hashlib.sha256(b"".join(files)).hexdigest()
        part_header = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode()
        parts = [part_header + file + b"\r\n" for file in files]
        headers = {
            "Content-Type": f'multipart/related; type="application/dicom"; boundary={boundary}',
            "Accept": _DICOM_JSON,
        }
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        return self._endpoint.post(b"".join([*parts, f"--{boundary}--\r\n".encode()]), headers)

    def _require_dicomweb(self, response: HttpResponse) -> None:
        if _parse_results(response) is None and not _is_status_only(response):
            raise DestinationUnavailableError(
                f"{self._endpoint} does not respond as a DICOMweb server. Check the url."
            )


def _parse_results(response: HttpResponse) -> Dataset | None:
    try:
        return Dataset.from_json(response.body) if response.media_type.endswith("json") else None
    except ValueError, TypeError, KeyError, AttributeError:
        return None


def _is_status_only(response: HttpResponse) -> bool:
    """Return whether the body is empty, or is DICOM XML, which this client does not parse."""
    return not response.body.strip() or response.media_type == _DICOM_XML
