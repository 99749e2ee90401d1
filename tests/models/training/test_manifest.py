import pytest

from maculink_models.training.manifest import BINARY_GRADES, ManifestError, read_manifest

CLEAN = "path,patient,split,amd,scan_width_mm\nin/a.png,P1,train,1,5.9\nin/b.png,P2,val,,8.8\n"


@pytest.fixture
def read_rows(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("a.png", "b.png"):
        (tmp_path / "in" / name).touch()

    def read_rows(text, encoding="utf-8"):
        (tmp_path / "m.csv").write_bytes(text.encode(encoding))
        rows = read_manifest(tmp_path / "m.csv", {"amd": BINARY_GRADES})
        return [
            (
                row.path.name,
                row.patient,
                row.split,
                row.labels["amd"],
                row.get_number("scan_width_mm"),
            )
            for row in rows
        ]

    return read_rows


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace("5.9", "5,9"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "Our scans, 2026\n\n" + CLEAN.replace("\n", "\n,,,,\n"),
        CLEAN.replace(
            "path,patient,split,amd,scan_width_mm", "Path,PATIENT,Split,AMD,Scan width mm"
        ),
        CLEAN.replace("train,1", "Train,TRUE").replace("val", "Validation").replace("/", "\\"),
        CLEAN.replace(",1,", ",1.0,").replace("\n", ",\n"),
    ],
)
def test_reads_spreadsheet_variants_identically(read_rows, text):
    assert read_rows(text) == [("a.png", "p1", "train", 1, 5.9), ("b.png", "p2", "val", None, 8.8)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("P2", "p1", "row 3: this patient is in val here and in train at row 2"),
        ("b.png", "a.png", "row 3: this file is in val here and in train at row 2"),
        ("b.png", "c.png", "row 3: there is no file 'in/c.png'"),
        ("val", "holdout", "row 3: split is 'holdout'"),
        (",1,", ",2,", "row 2: amd is '2'. Write 0 or 1"),
        ("8.8", "wide", "row 3: scan_width_mm is 'wide'"),
        ("5.9", "5,9", "row 2: 6 cells under 5 columns"),
        ("patient", "who", "lacks a column named patient"),
        ("scan_width_mm", "AMD", "two columns named amd"),
        ("path", "file", "no header row"),
    ],
)
def test_error_names_row_and_cause(read_rows, old, new, message):
    with pytest.raises(ManifestError, match=message):
        read_rows(CLEAN.replace(old, new))


def test_rejects_other_encodings(read_rows):
    with pytest.raises(ManifestError, match="CSV UTF-8"):
        read_rows(CLEAN, "utf-16")


def test_rows_without_patient_are_distinct_patients(read_rows):
    first, second = read_rows(CLEAN.replace("P1", "").replace("P2", ""))
    assert first[1] != second[1]
