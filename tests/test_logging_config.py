import json
import subprocess
import sys

SCRIPT = """
import logging, warnings
from maculink.logging_config import configure_logging
configure_logging("grader", "json")
name = "Secret" + "^Name"
logging.getLogger("pydicom").error(name)
warnings.warn(name)
try:
    int(name)
except ValueError:
    logging.getLogger("maculink.jobs").exception("A job failed", extra={"study": 7})
"""


def test_json_log_omits_library_messages():
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True
    )
    assert "Secret" not in result.stderr
    line = json.loads(result.stderr)
    assert (line["role"], line["study"], line["error"]) == ("grader", 7, "ValueError")
