"""Downloading the PDF of a study's current report."""

from fastapi import HTTPException, Response
from pydicom.errors import InvalidDicomError

from maculink import audit
from maculink.reports.encapsulated_pdf import extract_pdf
from maculink.site import Site
from maculink.web.dependencies import get_study_or_404
from maculink.web.entries import is_concealed
from maculink.worklist.study_details import find_pdf_file


def build_pdf_response(site: Site, actor: str, study_id: int, *, conceal: bool = False) -> Response:
    """Return the stored PDF, which is the one that the PACS received, and audit the download.

    Raises:
        HTTPException: 404 if there is no PDF, 410 if its file is unreadable, and with `conceal`,
            409 if the study awaits a blind read.
    """
    with site.read() as session:
        if is_concealed(site.config, get_study_or_404(session, study_id)) and conceal:
            raise HTTPException(409, "The report is hidden until a read is recorded.")
        if (file := find_pdf_file(session, study_id)) is None:
            raise HTTPException(404, "The current report of this study has no PDF.")
    try:
        content = extract_pdf(site.data_directory.get_path(file).read_bytes())
    except OSError, InvalidDicomError:
        raise HTTPException(410, "The report's file can no longer be read.") from None
    audit.record_view(site, actor, "download report", study_id)
    headers = {"Content-Disposition": f'attachment; filename="maculink-study-{study_id}.pdf"'}
    return Response(content, media_type="application/pdf", headers=headers)
