"""Sending files with DCMTK's storescu over loopback."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from pydicom.filereader import read_file_meta_info
from pydicom.uid import JPEGBaseline8Bit, JPEGLosslessSV1

from benchmarks.timing import measure_seconds
from tests.support.external_tools import find_program

# Otherwise DCMTK and Orthanc wait on Nagle's algorithm, which would bias ratios in our favour.
os.environ["TCP_NODELAY"] = "1"

_SYNTAX_OPTIONS = {JPEGLosslessSV1: ["-xs"], JPEGBaseline8Bit: ["-xy"]}


def send_files(port: int, files: Sequence[Path], ae_title: str = "MACULINK") -> float:
    """Send `files`, which share a transfer syntax, on one association. Returns the seconds."""
    options = _SYNTAX_OPTIONS.get(read_file_meta_info(files[0]).TransferSyntaxUID, [])
    command = [find_program("storescu"), "-R", *options, "-aec", ae_title, "127.0.0.1", str(port)]
    return measure_seconds(lambda: subprocess.run([*command, *files], check=True))
