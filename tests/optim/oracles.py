"""The optimizers that torch lacks, written straight from their formulas."""

import torch


class Formula(torch.optim.Optimizer):
    def __init__(self, parameters, **settings):
        super().__init__(parameters, settings)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weights in group["params"]:
                if weights.grad is not None:
                    weights -= group["lr"] * self.direction(weights, self.state[weights], **group)


def average(state, key, value, beta):
    state[key] = beta * state.get(key, 0) + (1 - beta) * value
    return state[key]


def moments(weights, state, betas):
    state["step"] = step = state.get("step", 0) + 1
    mean = average(state, "mean", weights.grad, betas[0])
    square = average(state, "square", weights.grad**2, betas[1])
    return mean, square, 1 - betas[0] ** step, 1 - betas[1] ** step


class UncorrectedAdam(Formula):
    def direction(self, weights, state, eps, weight_decay, **_):
        mean, square, _, _ = moments(weights, state, (0.9, 0.999))
        return mean / (square.sqrt() + eps) + weight_decay * weights


class Lion(Formula):
    def direction(self, weights, state, betas, weight_decay, **_):
        blend = betas[0] * state.get("mean", 0) + (1 - betas[0]) * weights.grad
        average(state, "mean", weights.grad, betas[1])
        return blend.sign() + weight_decay * weights


class Lamb(Formula):
    def direction(self, weights, state, eps, weight_decay, max_coeff, min_coeff, **_):
        mean, square, first, second = moments(weights, state, (0.9, 0.999))
        update = mean / (square.sqrt() + eps) + weight_decay * weights
        trust = (weights.norm() / update.norm()).clamp(min_coeff, max_coeff) if weights.any() else 1
        return update * trust * second**0.5 / first


class Muon(Formula):
    def direction(self, weights, state, hidden, weight_decay, eps, **_):
        if not hidden:
            mean, square, first, second = moments(weights, state, (0.9, 0.95))
            return mean / first / ((square / second).sqrt() + eps) + weight_decay * weights
        update = 0.05 * weights.grad + 0.95 * average(state, "mean", weights.grad, 0.95)
        matrices = update.flatten(1) if update.dim() == 4 else update
        left, values, right = torch.linalg.svd(matrices, full_matrices=False)
        values = values / values.norm(dim=-1, keepdim=True)
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        stretch = max(1, matrices.shape[-2] / matrices.shape[-1]) ** 0.5
        update = stretch * (left * values.unsqueeze(-2)) @ right
        return update.view_as(weights) + weight_decay * weights
