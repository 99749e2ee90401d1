"""Fixtures shared by the report tests."""

import numpy as np
import pytest

from maculink.reports import builder
from maculink.reports.rendering import fonts, heatmap_page, pdf, raster
from maculink.reports.rendering.canvas import TextShape
from tests.reports.factories import StudyBuilder
from tests.support.orthanc import _shared_orthanc, orthanc  # noqa: F401


@pytest.fixture
def study():
    return StudyBuilder()


class PageRecorder:
    """The lines of text of each rendered page, by the kind of page."""

    def __init__(self):
        self.summaries, self.heatmaps, self.pdfs = [], [], []

    @property
    def summary(self):
        return self.summaries[0]


@pytest.fixture
def pages(monkeypatch):
    """Record each page's text, and assert that no line leaves its page or overlaps another."""
    recorder = PageRecorder()

    def make_raster_spy(recorded_pages):
        def render_raster(sections):
            recorded_pages.append(list_checked_lines(sections))
            return raster.render_raster(sections)

        return render_raster

    def render_pdf(title, header, sections, footer):
        recorder.pdfs.append(list_checked_lines([header, *sections, footer]))
        return pdf.render_pdf(title, header, sections, footer)

    monkeypatch.setattr(builder, "render_raster", make_raster_spy(recorder.summaries))
    monkeypatch.setattr(heatmap_page, "render_raster", make_raster_spy(recorder.heatmaps))
    monkeypatch.setattr(builder, "render_pdf", render_pdf)
    return recorder


def list_checked_lines(sections):
    lines = []
    for section in sections:
        boxes = []
        for shape in (shape for shape in section.shapes if isinstance(shape, TextShape)):
            if not (ink_box := fonts.render_text_mask(shape.text, shape.font).getbbox()):
                continue
            box = np.add(ink_box, shape.bounds[:2] * 2).tolist()
            is_inside = min(*box, section.theme.width - box[2], section.height - box[3]) >= 0
            assert is_inside, f"{shape.text!r} is outside its section"
            for other_text, other in boxes:
                is_apart = any(box[i] >= other[i + 2] or other[i] >= box[i + 2] for i in (0, 1))
                assert is_apart, f"{shape.text!r} overlaps {other_text!r}"
            boxes.append((shape.text, box))
        lines += [text for text, _ in boxes]
    return lines
