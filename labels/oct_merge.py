"""Print an OCT manifest with the columns `irf` and `srf` added from the label files beside this.

Usage: python labels/oct_merge.py oct.csv > oct-labelled.csv
"""

import csv
import sys
from pathlib import Path

COMPARTMENTS = ("irf", "srf")
VALUES = {"present": "1", "absent": "0", "unsure": ""}


def read_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def main() -> None:
    labels = {
        row["path"]: {name: VALUES[row[name]] for name in COMPARTMENTS}
        for path in Path(__file__).parent.glob("oct-*.csv")
        for row in read_rows(path)
    }
    rows = read_rows(Path(sys.argv[1]))
    writer = csv.DictWriter(sys.stdout, [*rows[0], *COMPARTMENTS], lineterminator="\n")
    writer.writeheader()
    writer.writerows(row | labels.get(row["path"], {}) for row in rows)


if __name__ == "__main__":
    main()
