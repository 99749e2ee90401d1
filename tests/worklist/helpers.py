"""Helpers for reading the worklist and the export in tests."""

import codecs
import csv
import io
from dataclasses import replace

from maculink.worklist import queries
from maculink.worklist.filters import WorklistFilter


def get_page(site, **parameters):
    with site.read() as session:
        page = queries.get_worklist_page(session, site.config, WorklistFilter(**parameters))
    return replace(page, visits=[[study.id for study in visit] for visit in page.visits])


def list_study_ids(site, **parameters):
    return [study for visit in get_page(site, **parameters).visits for study in visit]


def parse_csv(content):
    assert content.startswith(codecs.BOM_UTF8)
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))
