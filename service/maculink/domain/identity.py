"""The patient and the study that an instance names, and when two identities are one patient."""

import re
import unicodedata
from dataclasses import dataclass, replace
from datetime import datetime, time, timedelta, tzinfo

from maculink.domain.formatting import parse_dicom_date

_PLACEHOLDER = re.compile(r"0*|9{3,}|x+|n ?a|none|null|test|unknown|no ?(id|name)|anon\w*")


@dataclass(frozen=True)
class PatientIdentity:
    """Decoded text, otherwise exactly as it was sent. An absent attribute is empty."""

    id: str = ""
    issuer: str = ""
    name: str = ""
    birth_date: str = ""
    sex: str = ""

    @property
    def match_key(self) -> tuple[str, str, str] | None:
        """The values that two studies of one patient must share. None if the ID is blank."""
        return (self.id, self.issuer, self.birth_date) if self.id.strip() else None

    @property
    def name_words(self) -> frozenset[str]:
        """The words of the name, without case, accents or order."""
        return frozenset(_split_words(self.name))

    @property
    def is_linkable(self) -> bool:
        """Whether this identifies anyone: an ID such as "0" needs a real name beside it."""
        is_anonymous = _is_placeholder(self.id) and _is_placeholder(self.name)
        return self.match_key is not None and not is_anonymous

    def contradicts(self, other: PatientIdentity) -> bool:
        """Return whether `other` is another person, although `match_key` agrees.

        With a real ID and a birth date the names need only share a word, which allows for a
        marriage or a corrected spelling. Otherwise they must be equal.
        """
        if {self.sex.strip(), other.sex.strip()} == {"F", "M"}:
            return True
        if self.name == other.name:
            return False
        words, other_words = self.name_words, other.name_words
        if _is_placeholder(self.id):
            return words != other_words
        if not (words and other_words):
            return False
        if parse_dicom_date(self.birth_date):
            return not any(len(word) > 1 for word in words & other_words) and words != other_words
        return words != other_words


@dataclass(frozen=True)
class StudyIdentity:
    """The attributes that a result must repeat to be filed with its images."""

    study_instance_uid: str
    patient: PatientIdentity = PatientIdentity()
    date: str = ""
    time: str = ""
    study_id: str = ""
    accession_number: str = ""
    referring_physician: str = ""
    description: str = ""
    timezone_offset: str = ""
    """Timezone Offset From UTC (0008,0201), such as "+0100". It applies to `date` and `time`."""

    @property
    def key(self) -> tuple[str, ...]:
        """Equal for the instances of one study; different for two patient IDs under one UID."""
        patient = self.patient
        patient_key = patient.match_key or ("", patient.issuer, patient.birth_date, patient.name)
        return (self.study_instance_uid, *patient_key)


@dataclass(frozen=True)
class InstanceHeader:
    """The attributes that intake reads before it responds to the sender."""

    study: StudyIdentity
    sop_class_uid: str
    sop_instance_uid: str
    is_own_result: bool = False
    """One of Maculink's own results, routed back by a PACS."""
    series_instance_uid: str = ""


def merge_identity(
    stored: StudyIdentity, received: StudyIdentity, is_resend: bool
) -> StudyIdentity:
    """Return a study's identity after an instance with the identity `received` has arrived.

    The latest name, sex and accession number apply. The other attributes often differ between the
    devices of one study, so only a resend of a known instance changes them. An empty value never
    replaces a stored one.
    """

    def select_value(old: str, new: str) -> str:
        return (new or old) if is_resend else (old or new)

    patient = replace(
        stored.patient,
        name=received.patient.name or stored.patient.name,
        sex=received.patient.sex or stored.patient.sex,
    )
    dated = stored if select_value(stored.date, received.date) == stored.date else received
    return replace(
        dated,
        patient=patient,
        accession_number=received.accession_number or stored.accession_number,
        study_id=select_value(stored.study_id, received.study_id),
        referring_physician=select_value(stored.referring_physician, received.referring_physician),
        description=select_value(stored.description, received.description),
    )


def compute_visit_time(identity: StudyIdentity, zone: tzinfo, now: datetime) -> datetime:
    """Return Study Date and Study Time as an aware time, or `now` if the date is implausible.

    `zone` applies if the device states no offset.
    """
    day = parse_dicom_date(identity.date)
    if day is None or not 1900 < day.year <= now.year + 1:
        return now
    try:
        digits = identity.time.replace(":", "").split(".")[0].strip().ljust(6, "0")
        time_of_day = time.strptime(digits, "%H%M%S")
    except ValueError:
        time_of_day = time()
    else:
        if re.fullmatch(r"[+-](0\d|1[0-4])[0-5]\d", offset := identity.timezone_offset.strip()):
            # A date without a time must not move to the neighbouring day.
            zone = (time.strptime(offset, "%z").tzinfo if identity.time.strip() else None) or zone
    visited_at = datetime.combine(day, time_of_day, zone)
    # A device with a wrong clock must not supply the patient's latest visit indefinitely.
    return visited_at if visited_at < now + timedelta(days=1) else now


def _split_words(text: str) -> list[str]:
    letters = unicodedata.normalize("NFKD", text.casefold())
    return re.findall(r"[^\W_]+", "".join(c for c in letters if not unicodedata.combining(c)))


def _is_placeholder(text: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(" ".join(_split_words(text))))
