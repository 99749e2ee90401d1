"""The inputs and outputs of a report. Importing this module loads no DICOM library."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, Protocol

from maculink.domain.formatting import format_timestamp
from maculink.domain.identity import StudyIdentity
from maculink_models.arrays import Heatmaps, Pixels

type ReportFileRole = Literal["sr", "summary", "pdf", "heatmap", "segmentation"]


@dataclass(frozen=True)
class SopReference:
    sop_class_uid: str
    sop_instance_uid: str
    series_instance_uid: str


@dataclass(frozen=True)
class ReportVersion:
    """One version of a study's report."""

    version: int
    """Counted from 1."""
    created_at: datetime
    """Aware, in the site's time zone. Every time on a page is printed in this zone."""
    predecessor: SopReference | None = None
    """The Structured Report that this one replaces."""
    also_replaces: tuple[SopReference, ...] = ()
    """Older reports that a PACS may treat as current, because it never got their successors."""

    @property
    def description(self) -> str:
        text = f"Report version {self.version}, {format_timestamp(self.created_at)}"
        return f"{text}, replaces the one before" if self.predecessor else text


@dataclass(frozen=True)
class ReportContext:
    """The patient, study and version that all objects of one report share."""

    identity: StudyIdentity
    report_version: ReportVersion


@dataclass(frozen=True)
class EncodedReportFile:
    role: ReportFileRole
    reference: SopReference
    content: bytes = field(repr=False)
    """A whole Part 10 file, in Explicit VR Little Endian. Empty if `is_reused`."""
    content_key: str | None = None
    """A digest of everything that the file shows. A later version can reuse a file that has one."""

    @property
    def is_reused(self) -> bool:
        """Whether this is an unchanged file of an earlier version, which was not built again."""
        return not self.content


type DerivedFiles = Mapping[int, Sequence[EncodedReportFile]]
"""An acquisition's heatmap and Segmentation, by the `id` of the acquisition."""


class ImageProvider(Protocol):
    """Pixels by `InstanceResult.key`. If a method raises, the report is built without the image."""

    def read_frames(self, key: str, frames: Sequence[int]) -> Pixels:
        """Return `frames`, counted from 0, as (n, rows, columns) or (n, rows, columns, 3)."""

    def read_heatmaps(self, key: str) -> Heatmaps:
        """Return the instance's heatmaps and masks, with one entry for each of its frames."""
