"""Retrieving earlier studies from the archive: a backfill, or images that retention removed."""

from dataclasses import dataclass
from datetime import date
from enum import Enum

from maculink.archive import inventory
from maculink.archive.client import RetrievalUnavailableError, open_archive
from maculink.archive.query import (
    ArchivedStudy,
    Period,
    StudySearch,
    build_identifier,
    parse_archived_study,
)
from maculink.archive.retrieve import StudyRetrieval
from maculink.config.settings import ArchiveSettings
from maculink.intake.transfer import Transfer, recover_abandoned_transfers
from maculink.network.associations import PeerError
from maculink.site import Site
from maculink.studies.release import release_backfilled_studies
from maculink_models.errors import MaculinkError

HEADROOM_BYTES = 5 << 30
"""Kept free above the reserve, so that old studies never displace new ones."""
_WHOLE_STUDY = ""
"""The series UID under which a retrieval is tracked as a transfer."""


class RetrievalStatus(Enum):
    """The values are printed by `maculink backfill`."""

    RETRIEVED = "pulled"
    UNCHANGED = "with nothing new"
    WITHDRAWN = "withdrawn"
    FAILED = "failed"


@dataclass(frozen=True)
class RetrievalResult:
    status: RetrievalStatus
    new_instance_count: int = 0
    error_message: str | None = None


class Backfill:
    """Keeps no progress of its own: the database shows what remains to be retrieved."""

    def __init__(self, site: Site, releasing_actor: str | None = None) -> None:
        """If `releasing_actor` is given, each study's reports are sent, audited under that name.

        Raises MaculinkError if the site has no archive, or reports cannot be sent in its mode.
        """
        if releasing_actor and site.config.mode == "silent":
            raise MaculinkError('--send-reports cannot be used with mode = "silent".')
        self._site, self._archive = site, _get_archive(site)
        self._releasing_actor = releasing_actor
        self._search = StudySearch()
        recover_abandoned_transfers(site)  # before this run resumes a killed one, and clears it

    @property
    def truncated_days(self) -> list[date]:
        """The days on which the archive's result limit may have hidden studies."""
        return sorted(self._search.truncated_days)

    def list_studies(self, period: Period) -> list[ArchivedStudy]:
        """Return the archive's eye studies of `period`, newest first."""
        with open_archive(self._site, self._archive) as client:
            return self._search.list_studies(client.find_matches, period)

    def retrieve_study(self, study: ArchivedStudy) -> RetrievalResult:
        """Retrieve what is missing of `study`. Raises only errors that affect every study."""
        site = self._site
        if inventory.is_withdrawn(site, study.uid):
            return RetrievalResult(RetrievalStatus.WITHDRAWN)
        result = RetrievalResult(RetrievalStatus.UNCHANGED)
        if not inventory.is_backfilled(site, study):
            result = self._retrieve_missing_instances(study)
        if self._releasing_actor and result.status is not RetrievalStatus.FAILED:
            release_backfilled_studies(site, study.uid, self._releasing_actor)
        return result

    def _retrieve_missing_instances(self, study: ArchivedStudy) -> RetrievalResult:
        site = self._site
        _require_headroom(site)
        known_uids = inventory.list_known_uids(site, study.uid)
        transfer, is_connected, is_complete, error_message = Transfer(site), False, False, None
        try:
            with open_archive(site, self._archive) as client:
                is_connected = True
                StudyRetrieval(client, study, lambda uid: uid not in known_uids).run(
                    on_start=lambda: transfer.add_series(study.uid, _WHOLE_STUDY)
                )
            if not transfer.has_series:
                transfer.add_series(study.uid, _WHOLE_STUDY)  # to clear an earlier interruption
            is_complete = True
        except PeerError as error:
            if not is_connected:
                raise
            error_message = str(error)
        finally:
            transfer.close(is_complete=is_complete)
        new_count = len(inventory.list_known_uids(site, study.uid) - known_uids)
        if error_message:
            return RetrievalResult(RetrievalStatus.FAILED, new_count, error_message)
        inventory.mark_backfilled(site, study)
        status = RetrievalStatus.RETRIEVED if new_count else RetrievalStatus.UNCHANGED
        return RetrievalResult(status, new_count)


def fetch_study(site: Site, study_instance_uid: str) -> int:
    """Retrieve a study's gradable images that retention removed, and return their count.

    Raises MaculinkError if any is still missing afterwards.
    """
    archive = _get_archive(site)
    removed_uids = inventory.list_removed_image_uids(site, study_instance_uid)
    if not removed_uids:
        return 0
    _require_headroom(site)
    identifier = build_identifier(
        "STUDY", StudyInstanceUID=study_instance_uid, NumberOfStudyRelatedSeries=""
    )
    with open_archive(site, archive) as client:
        for study in map(parse_archived_study, client.find_matches(identifier).matches):
            if study.uid == study_instance_uid:
                StudyRetrieval(client, study, removed_uids.__contains__, any_modality=True).run()
    if missing_uids := inventory.list_removed_image_uids(site, study_instance_uid):
        raise MaculinkError(f"The archive lacks {len(missing_uids)} of the study's images.")
    return len(removed_uids)


def _get_archive(site: Site) -> ArchiveSettings:
    if site.config.archive is None:
        raise MaculinkError("No [archive] is set: give its host, port and ae_title in the config.")
    return site.config.archive


def _require_headroom(site: Site) -> None:
    directory = site.data_directory
    if directory.get_free_bytes() < site.config.storage.reserve_mb * 2**20 + HEADROOM_BYTES:
        raise RetrievalUnavailableError(
            f"Under {HEADROOM_BYTES >> 30} GiB is free above the reserve in {directory.root}, "
            "and that is kept for new studies. Free some disk space."
        )
