"""Retrieving the gradable instances of one study, whatever the archive can list."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import batched

from pydicom import Dataset
from pynetdicom import AllStoragePresentationContexts

from maculink.archive.client import ArchiveClient, RetrieveFailure, open_archive
from maculink.archive.inventory import list_stored_uids
from maculink.archive.query import (
    EYE_MODALITIES,
    ArchivedStudy,
    FindResult,
    build_identifier,
    get_count,
)
from maculink.dicom.equipment import MANUFACTURER
from maculink.intake.spool import GRADABLE_CLASSES
from maculink.network.associations import PeerError

_UIDS_PER_REQUEST = 100
_MAX_STORAGE_CONTEXTS = 126
"""An association has at most 128 presentation contexts, two of them for query and retrieve."""


@dataclass(frozen=True)
class StudyRetrieval:
    client: ArchiveClient
    study: ArchivedStudy
    is_requested: Callable[[str], bool]
    """Selects instances by SOP Instance UID."""
    any_modality: bool = False

    def run(self, on_start: Callable[[], None] = lambda: None) -> None:
        """Retrieve the requested instances. Raises PeerError if any did not arrive.

        `on_start` is called before the first retrieve request, if there is one. Where a listing may
        be truncated, the whole series or study is requested.
        """
        listing = self.client.find_matches(
            self._build_identifier(
                "SERIES",
                SeriesInstanceUID="",
                Modality="",
                Manufacturer="",
                NumberOfSeriesRelatedInstances="",
            )
        )
        identifiers = [self._build_identifier("STUDY")]
        if _is_verified_complete(listing, self.study.series_count):
            identifiers = [
                identifier
                for series in filter(self._is_selected_series, listing.matches)
                for identifier in self._plan_series_requests(series)
            ]
        if identifiers:
            on_start()
        failures = list(filter(None, map(self.client.retrieve_instances, identifiers)))
        if failures and not self._retry_instances(listing, failures):
            raise PeerError(failures[0].message)

    def _plan_series_requests(self, series: Dataset) -> list[Dataset]:
        listing = self._list_instances(series)
        uids = [match.SOPInstanceUID for match in listing.matches if self._is_selected_image(match)]
        is_complete = _is_verified_complete(listing, _get_instance_count(series))
        if not is_complete or len(uids) == len(listing.matches):
            return [self._build_identifier("SERIES", series)]
        return [
            self._build_identifier("IMAGE", series, SOPInstanceUID=list(batch))
            for batch in batched(uids, _UIDS_PER_REQUEST, strict=False)
        ]

    def _retry_instances(self, series_listing: FindResult, failures: list[RetrieveFailure]) -> bool:
        """Request each missing image alone. Return whether only ungraded objects remain missing.

        A C-GET fails, and may stop, at an instance whose SOP class was not negotiated.
        """
        if any(failure.is_refused_locally for failure in failures):
            return False
        is_complete = not _is_truncated(series_listing, self.study.series_count)
        unexplained_uids = {uid for failure in failures for uid in failure.failed_uids}
        stored_uids = list_stored_uids(self.client.site, self.study.uid)
        for series in series_listing.matches:
            listing = self._list_instances(series)
            unexplained_uids -= {str(match.get("SOPInstanceUID")) for match in listing.matches}
            if not self._is_selected_series(series):
                continue
            is_complete &= bool(listing.matches)
            is_complete &= not _is_truncated(listing, _get_instance_count(series))
            for match in filter(self._is_selected_image, listing.matches):
                if match.SOPInstanceUID not in stored_uids:
                    is_complete &= self._retrieve_instance(series, match)
        return is_complete and bool(series_listing.matches) and not unexplained_uids

    def _retrieve_instance(self, series: Dataset, match: Dataset) -> bool:
        client = self.client
        identifier = self._build_identifier("IMAGE", series, SOPInstanceUID=match.SOPInstanceUID)
        if (failure := client.retrieve_instances(identifier)) is None:
            return True
        if (
            match.get("SOPClassUID")
            or failure.is_refused_locally
            or client.archive.retrieve != "get"
        ):
            return False
        # The archive does not list SOP classes. Only receiving it shows that it is not an image.
        other_classes = [
            str(context.abstract_syntax)
            for context in AllStoragePresentationContexts
            if context.abstract_syntax not in GRADABLE_CLASSES
        ]
        for storage_classes in batched(other_classes, _MAX_STORAGE_CONTEXTS, strict=False):
            with open_archive(client.site, client.archive, storage_classes) as other_client:
                if other_client.retrieve_instances(identifier) is None:
                    return True
        return False

    def _list_instances(self, series: Dataset) -> FindResult:
        identifier = self._build_identifier("IMAGE", series, SOPInstanceUID="", SOPClassUID="")
        return self.client.find_matches(identifier)

    def _is_selected_series(self, series: Dataset) -> bool:
        is_own_result = str(series.get("Manufacturer", "")).casefold() == MANUFACTURER.casefold()
        is_eye_modality = (series.get("Modality") or "") in ("", *EYE_MODALITIES)
        return self.any_modality or (is_eye_modality and not is_own_result)

    def _is_selected_image(self, match: Dataset) -> bool:
        is_gradable = (match.get("SOPClassUID") or "") in ("", *GRADABLE_CLASSES)
        uid = match.get("SOPInstanceUID")
        return bool(is_gradable and uid and self.is_requested(str(uid)))

    def _build_identifier(
        self, level: str, series: Dataset | None = None, **keys: object
    ) -> Dataset:
        if series is not None:
            keys["SeriesInstanceUID"] = series.get("SeriesInstanceUID")
        return build_identifier(level, StudyInstanceUID=self.study.uid, **keys)


def _get_instance_count(series: Dataset) -> int | None:
    return get_count(series, "NumberOfSeriesRelatedInstances")


def _is_truncated(listing: FindResult, expected_count: int | None) -> bool:
    return listing.is_truncated or len(listing.matches) < (expected_count or 0)


def _is_verified_complete(listing: FindResult, expected_count: int | None) -> bool:
    return expected_count is not None and not _is_truncated(listing, expected_count)
