"""Looking up one study for the command line."""

from sqlalchemy import select

from maculink.db.models.studies import Study
from maculink.site import Site
from maculink_models.errors import MaculinkError

_MAX_ID_DIGITS = 9  # fits a 32-bit integer column


def find_study_id(site: Site, name: str) -> int:
    """Return the id of the study whose Study Instance UID or id is `name`.

    A withdrawn study is returned only if no other study matches.

    Raises:
        MaculinkError: No study matches, or several patients' studies have that UID.
    """
    condition = Study.study_instance_uid == name
    if name.isdecimal() and len(name) <= _MAX_ID_DIGITS:
        condition |= Study.id == int(name)
    query = select(Study.id, Study.withdrawn_at).where(condition).order_by(Study.id)
    with site.read() as session:
        rows = session.execute(query).all()
    if not rows:
        raise MaculinkError(f"There is no study {name!r}. `maculink studies` lists them.")
    study_ids = [row.id for row in rows if not row.withdrawn_at] or [rows[-1].id]
    if len(study_ids) > 1:
        id_list = ", ".join(map(str, study_ids))
        raise MaculinkError(f"Several patients share that UID. Give one study's number: {id_list}.")
    return int(study_ids[0])


def list_study_uids(site: Site, study_id: int) -> list[tuple[str, str]]:
    """Return (description, UID) for every object of the study that a PACS may hold.

    Frames that were sent singly have their own UIDs, and are identified by their series.
    """
    with site.read() as session:
        study = session.get_one(Study, study_id)
        files = [file for report in study.reports if not report.retraction for file in report.files]
        uids = [
            *(("image", instance.sop_instance_uid) for instance in study.instances),
            *(("result", file.sop_instance_uid) for file in files),
            *(("result series", file.series_instance_uid) for file in files),
        ]
    return list(dict.fromkeys(uids))
