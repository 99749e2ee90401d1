"""The summary and the limits in a fundus bundle's model card."""

from maculink_models.fundus.config import (
    UNGRADABLE,
    FundusArchitecture,
    FundusThresholds,
    NetworkLayout,
    StepCheck,
)

_STEP_LIMITS = {
    StepCheck.READING_CENTRE: "The AREDS step was scored against the manifest's AREDS grades, "
    "which are taken to be a reading centre's.",
    StepCheck.COMPOSITES: "The AREDS step is an estimate. It was learnt from composited lesions, "
    "diagnoses and any lesion labels, and has never been scored against reading-centre grades. "
    "Figures on composites say nothing of agreement with graders.",
    StepCheck.FAILED: "It issues no AREDS step: on `val` the step did not separate dry AMD from "
    "normal eyes well enough.",
}


def describe_architecture(architecture: FundusArchitecture) -> str:
    if architecture.layout == NetworkLayout.COMPACT:
        return (
            "Grades colour fundus photographs with the multi-task heads of Chen et al. 2019 on "
            f"`{architecture.trunk}`. Its input is the retina within 5 mm of the fovea."
        )
    return f"The {architecture.layout} network of Chen et al. 2019, on `{architecture.trunk}`."


def describe_limits(thresholds: FundusThresholds) -> list[str]:
    limits = [
        _STEP_LIMITS[thresholds.step_check],
        "The 9-step table has not been checked against AREDS Report 17.",
        "Atrophy at the fovea is only suspected, and its absence rules nothing out.",
        "A photograph cannot show fluid, and an absent `other_disease` is no screening for "
        "diabetic retinopathy or glaucoma.",
    ]
    if not thresholds.rules_out_wet_amd:
        limits.append(
            "An absent `wet_amd` does not rule wet AMD out: that needs 80% of wet eyes found by "
            "cross-validation. AMD with no OCT therefore goes to a person."
        )
    if UNGRADABLE in thresholds.signs:
        limits.append(
            "The decision to reject an unclear photograph is learnt. The cause that is given for "
            "it comes from brightness and contrast measurements, and was not scored."
        )
    limits.append(
        "In a public data set the camera often predicts the label, which flatters the figures. "
        "Check the model on your own cameras and patients."
    )
    return limits
