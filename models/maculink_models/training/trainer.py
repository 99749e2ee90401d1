"""The training loop: seeded, so that a resumed run gives the same weights as a whole one."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from maculink_models.errors import MaculinkError
from maculink_models.training.config import Hyperparameters, TrainingJob
from maculink_models.training.muon import MuonAdamW

_WARM_UP_FRACTION = 0.05


class TrainingError(MaculinkError):
    pass


@dataclass(frozen=True)
class EpochResult:
    loss: float
    score: float


def fit_network(
    network: nn.Module,
    batch_loss: Callable[[], torch.Tensor],
    validate: Callable[[], float],
    schedule: Hyperparameters,
    job: TrainingJob,
    stage: str = "network",
) -> list[EpochResult]:
    """Train the network in place, on the job's device, and return each epoch's loss and score.

    `batch_loss` draws a batch and returns its loss. It must take all its randomness from torch,
    which is reseeded for each epoch.
    `validate` returns a score on `val`, higher being better. Raises `TrainingError` if the loss
    is not finite, or if the checkpoint belongs to another job.
    """
    optimizer = _create_optimizer(network, schedule, job.device)
    checkpoint = job.checkpoint_directory / f"{stage}.pt"
    history: list[EpochResult] = []
    best: dict[str, torch.Tensor] = {}
    if saved := _load_checkpoint(checkpoint, job):
        network.load_state_dict(saved["network"])
        optimizer.load_state_dict(saved["optimizer"])
        history, best = [EpochResult(*epoch) for epoch in saved["history"]], saved["best"]
        job.log(f"{stage}: resuming after epoch {len(history)}")

    for epoch_index in range(len(history), schedule.epochs):
        if _should_stop_early(history, schedule.early_stopping_epochs):
            break
        torch.manual_seed(job.seed * 100_003 + epoch_index)
        loss = _run_epoch(network.train(), batch_loss, optimizer, schedule, epoch_index)
        if not math.isfinite(loss):
            raise TrainingError(
                f"Training diverged in epoch {epoch_index + 1}. Lower --learning-rate."
            )
        network.eval()
        with torch.no_grad():
            epoch = EpochResult(loss, validate())
        if schedule.keep_best and all(epoch.score >= earlier.score for earlier in history):
            best = {name: value.clone() for name, value in network.state_dict().items()}
        history.append(epoch)
        state = {
            "job": job.fingerprint,
            "network": network.state_dict(),
            "optimizer": optimizer.state_dict(),
            "history": [(result.loss, result.score) for result in history],
            "best": best,
        }
        checkpoint.parent.mkdir(parents=True, exist_ok=True)
        torch.save(state, checkpoint.with_suffix(".partial"))
        checkpoint.with_suffix(".partial").replace(checkpoint)
        job.log(
            f"{stage}: epoch {epoch_index + 1}/{schedule.epochs}, "
            f"loss {loss:.4f}, val {epoch.score:.4f}"
        )

    if best:
        network.load_state_dict(best)
    network.eval()
    return history


def use_mixed_precision(device: str, on_cpu: bool = False) -> torch.autocast:
    """Return an autocast context: bfloat16 where the hardware supports it, else float32.

    On a CPU it slows some networks down, so there it needs `on_cpu`.
    """
    if device == "cpu":
        is_enabled = on_cpu and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    else:
        is_enabled = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(torch.device(device).type, torch.bfloat16, enabled=is_enabled)


def move_to_device[Network: nn.Module](network: Network, device: str) -> Network:
    """Move `network` to `device` in channels-last memory format, in place, and return it."""
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network


def _should_stop_early(history: list[EpochResult], epoch_count: int | None) -> bool:
    scores = [epoch.score for epoch in history]
    return bool(epoch_count and scores and max(scores) > max(scores[-epoch_count:]))


def _create_optimizer(
    network: nn.Module, schedule: Hyperparameters, device: str
) -> torch.optim.Optimizer:
    trained = [weight for weight in network.parameters() if weight.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in trained if weight.ndim > 1]},
        {"params": [weight for weight in trained if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    # With no weight decay, AdamW is Adam.
    return (MuonAdamW if schedule.use_muon else torch.optim.AdamW)(
        groups, lr=schedule.learning_rate, weight_decay=schedule.weight_decay, fused=device != "cpu"
    )


def _run_epoch(
    network: nn.Module,
    batch_loss: Callable[[], torch.Tensor],
    optimizer: torch.optim.Optimizer,
    schedule: Hyperparameters,
    epoch_index: int,
) -> float:
    def compute_rate_factor(step: int) -> float:
        progress = (epoch_index + (step + 0.5) / schedule.steps_per_epoch) / schedule.epochs
        cosine = (1 + math.cos(math.pi * progress)) / 2
        return min(progress / _WARM_UP_FRACTION, cosine) if schedule.anneal else 1.0

    # The factor depends only on the step and the epoch, so the checkpoint needs no scheduler.
    scheduler = LambdaLR(optimizer, compute_rate_factor)
    losses = []
    for _ in range(schedule.steps_per_epoch):
        optimizer.zero_grad()
        loss = batch_loss()
        loss.backward()  # type: ignore[no-untyped-call]
        nn.utils.clip_grad_norm_(network.parameters(), 2.0)
        optimizer.step()
        scheduler.step()
        losses.append(loss.detach())
    return float(torch.stack(losses).mean())


def _load_checkpoint(checkpoint: Path, job: TrainingJob) -> dict[str, Any] | None:
    if not checkpoint.exists():
        return None
    saved: dict[str, Any] = torch.load(checkpoint, map_location=job.device, weights_only=True)
    if saved["job"] != job.fingerprint:
        raise TrainingError(
            f"{job.output_directory} holds an interrupted run with another manifest or "
            f"other options. Repeat that command to resume it, or delete "
            f"{job.checkpoint_directory} to start again."
        )
    return saved
