from dataclasses import replace

from maculink.domain.decisions import EyeDecisionRequest
from maculink.domain.identity import PatientIdentity
from maculink.domain.results import Eye, Urgency
from tests.support import factories

MISSED_FLUID = EyeDecisionRequest(Eye.RIGHT, Urgency.URGENT, {"fluid": True}, reason="SRF")
FALSE_FLUID = EyeDecisionRequest(Eye.RIGHT, Urgency.NONE, {"fluid": False}, reason="Shadow")
ACKNOWLEDGEMENT = EyeDecisionRequest(Eye.RIGHT)


def make_new_identity(date=""):
    patient = PatientIdentity(f"P{factories.generate_uid()}", "CLINIC", "Test^Anna", "19450302")
    return factories.make_study_identity(patient, date)


def create_decided_study(site, request, model="Model", **findings):
    scan = factories.make_line_scan(**findings)
    scan = replace(scan, source=replace(scan.source, model=model))
    study_id = factories.create_graded_study(site, make_new_identity(), scan)
    factories.decide_study(site, study_id, eyes=[request])
    return study_id


def create_mixed_decisions(site, second_model="Other"):
    """Fluid: 2 found, 1 missed on the second device, 1 false, 2 absent. Returns the miss's id."""
    for fluid in (True, True, False, False):
        create_decided_study(site, ACKNOWLEDGEMENT, fluid=fluid)
    create_decided_study(site, FALSE_FLUID, fluid=True)
    return create_decided_study(site, MISSED_FLUID, second_model)
