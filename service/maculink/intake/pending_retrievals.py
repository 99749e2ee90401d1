"""The C-MOVE requests in progress, by which the listener recognises retrieved instances.

The Move Originator AE Title cannot identify them: it is optional, and some archives send their own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from sqlalchemy import delete, select

from maculink.db.models.transfers import PendingRetrieval
from maculink.db.recency import is_recent
from maculink.site import Site

_LIFETIME = timedelta(hours=1)


@contextmanager
def register_retrieval(site: Site, study_instance_uid: str) -> Iterator[None]:
    """After an exception the record remains until it expires: the archive may still be sending."""
    with site.write() as session:
        is_expired = ~is_recent(PendingRetrieval.requested_at, _LIFETIME)
        session.execute(delete(PendingRetrieval).where(is_expired))
        session.add(retrieval := PendingRetrieval(study_instance_uid=study_instance_uid))
    yield
    with site.write() as session:
        session.execute(delete(PendingRetrieval).filter_by(id=retrieval.id))


def is_retrieval_pending(site: Site, study_instance_uid: str) -> bool:
    query = select(PendingRetrieval).where(
        PendingRetrieval.study_instance_uid == study_instance_uid,
        is_recent(PendingRetrieval.requested_at, _LIFETIME),
    )
    with site.read() as session:
        return bool(session.scalar(select(query.exists())))
