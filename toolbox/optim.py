"""The Muon optimiser, and a schedule that follows the validation loss."""

import math
from typing import Any

import torch
from torch import Tensor

PLATEAU_PATIENCE = 5  # evaluations without a lower loss


def newton_schulz(matrix: Tensor, rounds: int) -> Tensor:
    """A matrix with the same directions, and all its singular values near 1."""
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(rounds):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.775 * gram + 2.0315 * gram @ gram) @ matrix  # Muon's published coefficients
    return matrix


class Muon(torch.optim.AdamW):
    """AdamW, but a group with "muon": True steps along its orthogonalised momentum (Muon, by Jordan et al., 2024).

    Faint cues are then learnt about as soon as strong ones, so a small network needs far fewer steps. Such a group may
    set "rounds" of Newton-Schulz iteration, and "like_adamw", which makes its steps as long as AdamW's at one rate.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._marked = [i for i, group in enumerate(self.param_groups) if group.get("muon")]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for i in self._marked:
            self._orthogonal_step(self.param_groups[i])
        super().step()

    def _orthogonal_step(self, group: dict) -> None:
        beta = group["betas"][0]
        for weight in group["params"]:
            state = self.state[weight]
            if not state:
                state.update(momentum=torch.zeros_like(weight), step=torch.zeros(()))  # AdamW's loader wants a step
            state["step"] += 1
            state["momentum"].lerp_(weight.grad, 1 - beta)
            ahead = weight.grad.lerp(state["momentum"], beta).flatten(1)  # Nesterov's
            direction = newton_schulz(ahead, group.get("rounds", 5)).view_as(weight)
            scale = 0.2 * math.sqrt(max(ahead.shape)) if group.get("like_adamw") else 1
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(direction, alpha=scale * group["lr"])
            weight.grad = None  # so AdamW passes over it


def plateau_decay(history: list[dict]) -> float:
    """What a rate is multiplied by, after these evaluations: 0.2 for each plateau of their val_loss."""
    decay = 1.0
    lowest = math.inf
    waited = 0
    for row in history:
        waited = 0 if row["val_loss"] < lowest else waited + 1
        lowest = min(lowest, row["val_loss"])
        if waited > PLATEAU_PATIENCE:
            decay *= 0.2
            waited = 0
    return decay
