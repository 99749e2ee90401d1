"""The fast path of ingest leaves the database as the general path does."""

from dataclasses import replace

import pytest
from sqlalchemy import inspect

from maculink.db.models.studies import Instance, Study
from maculink.studies import ingest
from maculink.studies.append import try_append_instance
from tests.support.factories import (
    load_rows,
    make_study_identity,
    receive_instance,
)

IDENTITY = make_study_identity()
CORRECTED = replace(IDENTITY, accession_number="A78")


def dump_rows(site):
    """Return every column but for random values, and for times only whether they are set."""
    return [
        {
            key: getattr(row, key) is None if key.endswith(("_at", "_since")) else getattr(row, key)
            for key in set(inspect(table).columns.keys())
            - inspect(row).unloaded
            - {"file", "summary"}
        }
        for table in (Study, Instance)
        for row in load_rows(site, table)
    ] + sorted(repr(queued.job) for queued in site.queue.list_unfinished_jobs())


def receive_sequence(site):
    for number, identity in enumerate([IDENTITY, IDENTITY, CORRECTED, CORRECTED]):
        receive_instance(site, identity, f"1.{number}", f"digest {number}")
    receive_instance(site, CORRECTED, "1.0", "other content")


@pytest.mark.parametrize("mode", ["live", "silent"])
def test_both_paths_give_the_same_rows(make_site, any_database, monkeypatch, mode):
    appended = []

    def record_append(*arguments):
        appended.append(try_append_instance(*arguments))
        return appended[-1]

    fast_site, general_site = make_site(mode=mode, **any_database), make_site(mode=mode)
    monkeypatch.setattr(ingest, "try_append_instance", record_append)
    receive_sequence(fast_site)
    monkeypatch.setattr(ingest, "try_append_instance", lambda *arguments: None)
    receive_sequence(general_site)

    assert appended == [None, (1, 2), None, (1, 4), None]
    assert dump_rows(fast_site) == dump_rows(general_site)
