import pytest
import torch

from maculink_models.fundus.training.labels import get_graded_combinations
from maculink_models.fundus.training.losses import compute_task_losses
from tests.models.fundus.factories import build_row


def test_only_known_labels_contribute_cross_entropy():
    logits = torch.arange(6.0)[None]
    predictions = {"amd": logits[:, :1], "drusen_area": logits, "depigmentation": logits[:, :4]}
    combinations = torch.from_numpy(get_graded_combinations(build_row(drusen_area=2)))[None]
    batch = {"amd": torch.tensor([[torch.nan]]), "combinations": combinations}
    losses = compute_task_losses(predictions, batch)
    expected = {"amd": 0, "drusen_area": -logits.log_softmax(1)[0, 2].item(), "depigmentation": 0}
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected, abs=1e-6)
