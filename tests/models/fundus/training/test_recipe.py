import csv

import cv2
import numpy as np
import pytest
import timm
import torch
from PIL import Image

from maculink_models.errors import MaculinkError
from maculink_models.fundus import areds
from maculink_models.fundus.config import FundusArchitecture, NetworkLayout, StepCheck
from maculink_models.fundus.grader import FundusGrader
from maculink_models.fundus.networks.chen import INCEPTION, ChenNetwork
from maculink_models.fundus.networks.factory import load_networks
from maculink_models.fundus.preprocessing import crop_field, normalise_colour
from maculink_models.fundus.training import thresholds
from maculink_models.training import commands
from maculink_models.training.config import TrainingJob
from tests.models.fundus.factories import DRUSEN_GRADES, NO_LESION_GRADES

TINY_BACKBONE = "test_efficientnet"


@pytest.fixture(autouse=True)
def disable_downloads(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(
        timm,
        "create_model",
        lambda *args, **options: create(*args, **options | {"pretrained": False}),
    )


@pytest.fixture
def build_job(tmp_path, retina):
    def build(recipe, classes, splits=("train", "val"), **options):
        rows = [
            {"path": f"{split}{index}.jpg", "patient": f"{split}{index}", "split": split} | labels
            for split in splits
            for index, labels in enumerate(classes)
        ]
        for row in rows:
            Image.fromarray(cv2.resize(retina, (512, 512))).save(tmp_path / row["path"], quality=95)
        with (tmp_path / "eyes.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
        bounds = {"epochs": 1, "steps_per_epoch": 1, "batch_size": 2}
        return TrainingJob(tmp_path / "eyes.csv", tmp_path / "out", recipe, **bounds | options)

    return build


def test_paper_network_layer_widths():
    with torch.device("meta"):
        (branch,) = ChenNetwork(
            FundusArchitecture(NetworkLayout.MULTI_TASK, INCEPTION, ()), pretrained=False
        ).branches

    def list_widths(layers):
        return [
            getattr(layer, "out_features", None) or layer.p
            for layer in layers
            if not isinstance(layer, torch.nn.ReLU)
        ]

    assert branch.trunk.channels == [2048]
    assert list_widths(branch.shared) == [1024, 0.5]
    assert [list_widths(head) for head in branch.heads.values()] == [
        [256, 0.5, 128, grades] for grades in (6, 2, 2, 4)
    ]


def test_paper_recipe_trains_in_two_phases(build_job, retina, monkeypatch):
    monkeypatch.setattr(thresholds, "_MIN_AREDS_GRADED_EYES", 2)
    log_lines = []
    job = build_job(
        "fundus-chen",
        [NO_LESION_GRADES, DRUSEN_GRADES],
        ("train", "val", "external"),
        backbone=TINY_BACKBONE,
        log=log_lines.append,
    )
    bundle = commands.train(job)

    stages = [line.partition(":")[0] for line in log_lines if ": epoch" in line]
    assert stages == ["shared", "head-amd", *(f"head-{name}" for name in areds.CHARACTERISTICS)]
    assert bundle.thresholds["step_check"] == StepCheck.READING_CENTRE
    grade, heatmaps = FundusGrader(bundle).grade(retina)
    assert (grade.wet_amd, list(heatmaps)) == (None, ["amd"])
    scales = commands.evaluate(bundle, job.manifest, log=log_lines.append)["external"]["scales"]
    assert set(scales) == {"areds_step", "drusen_area", "increased_pigment"}
    assert scales["areds_step"]["images"] == np.sum(scales["areds_step"]["confusion"]) == 2


def test_single_task_network_shares_no_weights():
    network = ChenNetwork(
        FundusArchitecture(NetworkLayout.SINGLE_TASK, TINY_BACKBONE, ("amd",)), pretrained=False
    )
    assert [list(branch.heads) for branch in network.branches] == [
        [name] for name in ("amd", *areds.CHARACTERISTICS)
    ]
    assert len({id(branch.trunk) for branch in network.branches}) == 5


def test_direct_recipe_cross_validates_on_steps_alone(build_job):
    steps = [{"areds_step": 1}, {"areds_step": 7}] * 5
    bundle = commands.train(build_job("fundus-chen-direct", steps, backbone=TINY_BACKBONE, folds=2))
    assert (
        bundle.manifest["figures"]["2-fold cross-validation"]["scales"]["areds_step"]["images"]
        == 20
    )
    assert "Kappa" in (bundle.path / "CARD.md").read_text()


def test_fine_tuning_keeps_thresholds_of_unlabelled_findings(build_job, grader):
    shipped = grader.bundle
    adapted = commands.train(build_job("fundus", [{"amd": 0}, {"amd": 1}], start_from=shipped))
    assert adapted.version != shipped.version
    assert adapted.thresholds["findings"]["wet_amd"] == shipped.thresholds["findings"]["wet_amd"]


def test_training_from_released_bundle_adds_signs_and_keeps_weights(build_job, released_bundle):
    classes = [
        {"amd": 0, "other_disease": 0, "gradable": 1},
        {"amd": 1, "other_disease": 0, "gradable": 0},
    ]
    bundle = commands.train(
        build_job("fundus", classes, start_from=released_bundle, learning_rate=1e-9)
    )
    assert list(bundle.thresholds["signs"]) == ["abnormal", "ungradable"]
    child, parent = (load_networks(item)["grade"] for item in (bundle, released_bundle))
    for name in ("amd", "cataract"):
        child_row, parent_row = (
            network.local_evidence.weight[network.evidence_names.index(name)]
            for network in (child, parent)
        )
        assert torch.equal(child_row, parent_row)


def test_landmark_bundle_cannot_grade(build_job):
    bundle = commands.train(build_job("fundus-survey", [{"amd": 0}], batch_size=24))
    with pytest.raises(MaculinkError, match="no finished grading network"):
        FundusGrader(bundle)


def test_split_without_amd_is_rejected(build_job):
    with pytest.raises(MaculinkError, match="train needs gradable photographs both with AMD and"):
        commands.train(build_job("fundus", [{"amd": 0}]))


def test_exported_graph_matches_torch(grader, retina):
    prediction = grader.predict(retina)
    config = FundusArchitecture.from_json(grader.bundle.architecture).preprocessing
    crop = crop_field(prediction.field, prediction.crop.landmarks, config)
    images = normalise_colour(crop.pixels, crop.mask, config).transpose(2, 0, 1)[None]
    with torch.no_grad():
        expected = load_networks(grader.bundle)["grade"](torch.from_numpy(images).float())
    for actual, expected_output in zip(
        grader.grading_engine.run(images).values(), expected, strict=True
    ):
        assert actual == pytest.approx(expected_output.numpy(), abs=2e-3)
