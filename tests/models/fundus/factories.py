"""Builders for the fundus tests."""

from pathlib import Path

from maculink_models.fundus import areds
from maculink_models.fundus.training.labels import LABELS
from maculink_models.training.manifest import ManifestRow

NO_LESION_GRADES = dict.fromkeys(areds.CHARACTERISTICS, 0)
DRUSEN_GRADES = NO_LESION_GRADES | {"drusen_area": 5, "increased_pigment": 1}


def build_row(patient="p", *, source="", finding="", **labels):
    return ManifestRow(
        "m.csv, row 2",
        {"source": source, "finding": finding},
        path=Path("a.png"),
        patient=patient,
        split="train",
        labels=dict.fromkeys(LABELS) | labels,
    )
