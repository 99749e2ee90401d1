"""UIDs of the non-storage SOP classes. pynetdicom defines them at run time, invisibly to mypy."""

from pydicom.uid import UID
from pynetdicom.sop_class import (  # type: ignore[attr-defined]
    StorageCommitmentPushModel,
    StorageCommitmentPushModelInstance,
    StudyRootQueryRetrieveInformationModelFind,
    StudyRootQueryRetrieveInformationModelGet,
    StudyRootQueryRetrieveInformationModelMove,
    Verification,
)

VERIFICATION: UID = Verification
STORAGE_COMMITMENT: UID = StorageCommitmentPushModel
STORAGE_COMMITMENT_INSTANCE: UID = StorageCommitmentPushModelInstance
STUDY_ROOT_FIND: UID = StudyRootQueryRetrieveInformationModelFind
STUDY_ROOT_GET: UID = StudyRootQueryRetrieveInformationModelGet
STUDY_ROOT_MOVE: UID = StudyRootQueryRetrieveInformationModelMove
