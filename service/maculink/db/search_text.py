"""The normalised text that studies are searched by: no case, accents or name separators."""

import unicodedata

from maculink.domain.formatting import parse_dicom_date
from maculink.domain.identity import StudyIdentity

_MAX_LENGTH = 600  # characters; a PostgreSQL B-tree entry holds at most 2,700 bytes
_TRANSLATIONS = str.maketrans(
    # Letters that Unicode does not decompose, then separators.
    {"ø": "o", "ł": "l", "đ": "d", "æ": "ae", "œ": "oe", "\u0131": "i"}
    | {"^": " ", "=": " ", ",": " ", "'": "", "\u2019": ""}
)


def build_search_text(identity: StudyIdentity) -> str:
    """Return the patient ID, accession number, ISO birth date and name, normalised.

    The Study Instance UID is left out, because its digits would match many IDs by chance.
    """
    patient = identity.patient
    birth_date = parse_dicom_date(patient.birth_date) or patient.birth_date
    id_forms = dict.fromkeys((patient.id, "".join(patient.id.split())))
    fields = (*id_forms, identity.accession_number, str(birth_date), patient.name)
    return normalize_text(" ".join(fields))[:_MAX_LENGTH]


def build_search_id(patient_id: str) -> str:
    """Return `patient_id` normalised and without whitespace, for exact matches."""
    return "".join(normalize_text(patient_id).split())[:_MAX_LENGTH]


def normalize_text(text: str) -> str:
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    letters = "".join(letter for letter in decomposed if not unicodedata.combining(letter))
    return letters.translate(_TRANSLATIONS)
