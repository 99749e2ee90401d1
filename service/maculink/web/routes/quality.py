"""The administrator's Quality page and its PDF."""

from urllib.parse import quote

from fastapi import APIRouter, Request, Response

from maculink import audit
from maculink.quality.pdf import build_quality_pdf
from maculink.quality.plots import render_svg
from maculink.quality.report import build_quality_report
from maculink.quality.sections import build_sections, format_scope
from maculink.web.dependencies import AdministratorUser, CurrentSite
from maculink.web.forms import parse_query
from maculink.web.templating import render_page
from maculink.worklist.filters import DateRange

router = APIRouter()


class QualityFilter(DateRange):
    blind_only: bool = False


@router.get("/quality")
def get_quality_page(request: Request, site: CurrentSite, user: AdministratorUser) -> Response:
    criteria, form = parse_query(QualityFilter, request)
    if form.errors:
        return render_page(request, "quality.html", 400, values=form.values, errors=form.errors)
    audit.record_view(site, user.name, "view quality")
    report = build_quality_report(site, **dict(criteria))
    return render_page(
        request,
        "quality.html",
        values=dict(criteria) | {"since": report.since, "until": report.until},
        errors={},
        scope=format_scope(report),
        drift_warning=report.drift.warning,
        sections=[
            (section, [f"data:image/svg+xml,{quote(render_svg(plot))}" for plot in section.plots])
            for section in build_sections(report)
        ],
    )


@router.get("/quality.pdf")
def download_quality_pdf(request: Request, site: CurrentSite, user: AdministratorUser) -> Response:
    criteria, form = parse_query(QualityFilter, request)
    if form.errors:
        return get_quality_page(request, site, user)
    report = build_quality_report(site, **dict(criteria))
    detail = f"quality report, {report.since} to {report.until}"
    audit.commit_audit_entry(site, user.name, "export", detail=detail)
    filename = f"maculink-quality-{report.until}.pdf"
    return Response(
        build_quality_pdf(report),
        media_type="application/pdf",
        headers={"Content-Disposition": f'attachment; filename="{filename}"'},
    )
