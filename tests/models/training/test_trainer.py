from dataclasses import replace

import pytest
import torch
from torch import nn

from maculink_models.training.config import Hyperparameters, TrainingJob
from maculink_models.training.trainer import TrainingError, fit_network

SCHEDULE = Hyperparameters(epochs=4, steps_per_epoch=3, batch_size=8, learning_rate=0.05)


@pytest.fixture
def job(tmp_path):
    (tmp_path / "m.csv").write_text("path")
    return TrainingJob(tmp_path / "m.csv", tmp_path / "out", "oct", log=lambda line: None)


def run_training(job, scores=(1, 2, 3, 4), schedule=SCHEDULE, scale=1.0):
    """Return the last weights and those after each epoch. Interrupts when `scores` end."""
    torch.manual_seed(0)
    network, epoch_weights = nn.Sequential(nn.Dropout(0.2), nn.Linear(3, 1)), []

    def compute_batch_loss():
        inputs = torch.randn(8, 3)
        return (network(inputs)[:, 0] - inputs.sum(dim=1)).square().mean() * scale

    def validate():
        if len(epoch_weights) == len(scores):
            raise KeyboardInterrupt
        epoch_weights.append(network[1].weight.tolist())
        return scores[len(epoch_weights) - 1]

    fit_network(network, compute_batch_loss, validate, schedule, job)
    return network[1].weight.tolist(), epoch_weights


def test_interrupted_run_resumes_to_the_same_weights(job, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_training(job, scores=(1, 2))
    resumed, epochs = run_training(job)
    assert len(epochs) == 2
    assert resumed == run_training(replace(job, output_directory=tmp_path / "whole"))[0]
    assert resumed != run_training(replace(job, output_directory=tmp_path / "other", seed=1))[0]


def test_run_is_not_resumed_with_another_manifest(job):
    run_training(job)
    job.manifest.write_text("path\nnew.png")
    with pytest.raises(TrainingError, match="another manifest or other options"):
        run_training(job)


def test_early_stopping_keeps_best_epoch(job):
    kept, epochs = run_training(
        job, (1, 3, 2, 9), replace(SCHEDULE, keep_best=True, early_stopping_epochs=1)
    )
    assert (kept, len(epochs)) == (epochs[1], 3)


def test_divergence_stops_training(job):
    with pytest.raises(TrainingError, match="diverged in epoch 1"):
        run_training(job, scale=float("nan"))
