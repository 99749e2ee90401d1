"""The STOW-RS origin server (PS3.18 10.5). Each part streams to the spool as it arrives."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect

from maculink.domain.identity import InstanceHeader
from maculink.intake.spool import InstanceOrigin, SpoolWriter, StoreRejectedError
from maculink.intake.transfer import Transfer
from maculink.network.log_filters import suppress_dicom_library_logs
from maculink.network.status import DimseStatus
from maculink.site import Site

MAX_PARTS = 10_000
IDLE_TIMEOUT_SECONDS = 60


class DicomJsonResponse(JSONResponse):
    media_type = "application/dicom+json"


def create_stow_router(site: Site, authenticate: Callable[..., Any]) -> APIRouter:
    """`authenticate` is a dependency that returns the caller's name, or refuses the request."""
    suppress_dicom_library_logs()
    router = APIRouter(
        prefix="/dicom-web", tags=["DICOMweb"], default_response_class=DicomJsonResponse
    )

    @router.post("/studies")
    async def store_instances(
        request: Request, caller: Annotated[str, Depends(authenticate)]
    ) -> DicomJsonResponse:
        """STOW-RS. The body is `multipart/related; type="application/dicom"`."""
        return await _store_request(site, request, caller, None)

    @router.post("/studies/{study_instance_uid}")
    async def store_instances_of_a_study(
        request: Request, caller: Annotated[str, Depends(authenticate)], study_instance_uid: str
    ) -> DicomJsonResponse:
        """STOW-RS. An instance of any other study is refused."""
        return await _store_request(site, request, caller, study_instance_uid)

    return router


@dataclass(frozen=True)
class _PartResult:
    header: InstanceHeader | None
    rejection: StoreRejectedError | None


class _Upload:
    """Parses one multipart body. Its methods block, so they run outside the event loop."""

    def __init__(self, site: Site, token_name: str, study_uid: str | None, boundary: bytes) -> None:
        self._site, self._token_name, self._study_uid = site, token_name, study_uid
        self._origin = InstanceOrigin(
            any(
                sender.secondary_capture and sender.ae_title == token_name
                for sender in site.config.senders
            )
        )
        self._transfer = Transfer(site)
        self._writer: SpoolWriter | None = None
        self._lock = threading.Lock()  # a cancelled request can close it while a thread writes
        self._parser = MultipartParser(
            boundary,
            {
                "on_part_begin": self._on_part_begin,
                "on_part_data": self._on_part_data,
                "on_part_end": self._on_part_end,
                "on_end": self._on_end,
            },
        )
        self.results: list[_PartResult] = []
        self.is_complete = False

    def write_chunk(self, chunk: bytes) -> None:
        """Raises FormParserError, or StoreRejectedError past `MAX_PARTS`."""
        with self._lock:
            self._parser.write(chunk)

    def close(self) -> None:
        with self._lock:
            if self._writer:
                self._writer.abort()
            self._transfer.close(is_complete=self.is_complete)

    def _on_part_begin(self) -> None:
        if len(self.results) == MAX_PARTS:
            raise StoreRejectedError(
                DimseStatus.LIMIT_EXCEEDED, f"a request holds at most {MAX_PARTS:,} instances"
            )
        self._writer = SpoolWriter(
            self._site, self._transfer, self._token_name, lambda header: self._origin
        )

    def _on_part_data(self, data: bytes, start: int, end: int) -> None:
        assert self._writer
        self._writer.write(memoryview(data)[start:end])

    def _on_part_end(self) -> None:
        writer, self._writer = self._writer, None
        assert writer
        writer.finish(self._study_uid)
        self.results.append(_PartResult(writer.header, writer.rejection))

    def _on_end(self) -> None:
        self.is_complete = True


async def _store_request(
    site: Site, request: Request, token_name: str, study_uid: str | None
) -> DicomJsonResponse:
    try:
        upload = _Upload(site, token_name, study_uid, _get_boundary(request))
    except FormParserError:
        raise HTTPException(HTTPStatus.BAD_REQUEST, "The multipart boundary is invalid.") from None
    body_error = StoreRejectedError(
        DimseStatus.CANNOT_UNDERSTAND, "the multipart body is malformed or truncated"
    )
    try:
        chunks = request.stream()
        while chunk := await asyncio.wait_for(anext(chunks, b""), IDLE_TIMEOUT_SECONDS):
            await run_in_threadpool(upload.write_chunk, chunk)
    except StoreRejectedError as rejection:
        body_error = rejection
    except FormParserError, ClientDisconnect, TimeoutError:
        pass
    finally:
        await asyncio.shield(asyncio.to_thread(upload.close))
    if not upload.results:
        raise HTTPException(
            HTTPStatus.BAD_REQUEST, "The multipart body contains no complete instance."
        )
    body_results = [] if upload.is_complete else [_PartResult(None, body_error)]
    return _build_response(upload.results + body_results)


def _get_boundary(request: Request) -> bytes:
    media_type, options = parse_options_header(request.headers.get("content-type"))
    parts_type = options.get(b"type", b"application/dicom").lower()
    if (media_type, parts_type) != (b"multipart/related", b"application/dicom"):
        raise HTTPException(
            HTTPStatus.UNSUPPORTED_MEDIA_TYPE, 'Send multipart/related; type="application/dicom".'
        )
    if not options.get(b"boundary"):
        raise HTTPException(HTTPStatus.BAD_REQUEST, "The Content-Type names no boundary.")
    return options[b"boundary"]


def _build_response(results: list[_PartResult]) -> DicomJsonResponse:
    """PS3.18 I.1. Built without pydicom, which would reject a sender's invalid UID."""
    body: dict[str, Any] = {"00081190": {"vr": "UR"}}  # Retrieve URL: nothing can be retrieved
    for result in results:
        item: dict[str, Any] = {}
        sequence = "00081199"  # Referenced SOP Sequence
        if header := result.header:
            item["00081150"] = {"vr": "UI", "Value": [header.sop_class_uid]}
            item["00081155"] = {"vr": "UI", "Value": [header.sop_instance_uid]}
        if rejection := result.rejection:
            item["00081197"] = {"vr": "US", "Value": [rejection.status]}
            item["00000902"] = {"vr": "LO", "Value": [rejection.comment]}
            sequence = "00081198" if header else "0008119A"  # Failed SOP, or Other Failures
        if item:
            body.setdefault(sequence, {"vr": "SQ", "Value": []})["Value"].append(item)
    return DicomJsonResponse(body, _get_http_status(results))


def _get_http_status(results: list[_PartResult]) -> HTTPStatus:
    statuses = {
        result.rejection.status if result.rejection else DimseStatus.SUCCESS for result in results
    }
    if DimseStatus.SUCCESS in statuses:
        return HTTPStatus.OK if len(statuses) == 1 else HTTPStatus.ACCEPTED
    if DimseStatus.OUT_OF_RESOURCES in statuses:
        return HTTPStatus.SERVICE_UNAVAILABLE
    return HTTPStatus.CONFLICT
