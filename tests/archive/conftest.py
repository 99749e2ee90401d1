from tests.intake.fixtures import start_listener  # noqa: F401
from tests.support.orthanc import _shared_orthanc, orthanc  # noqa: F401
