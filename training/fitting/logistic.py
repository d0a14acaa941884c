"""Ridge logistic regression under linear inequality constraints.

No library supports both the constraints and an implicit design matrix. The solver is conjugate
gradients on the exact gradient, preconditioned by a Hessian that may be sampled or stale.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.linalg import solve_triangular
from scipy.linalg.lapack import dposv, dpotri
from scipy.optimize import nnls

from pdscore.scoring.odds import sigmoid
from pdscore.scoring.values import Bools, Floats

SEARCH_TOLERANCE = 0.02
"""The convergence tolerance on the total log-likelihood when comparing candidates."""
FINAL_TOLERANCE = 1e-13
BINDING_SLACK = 1e-10
"""A constraint with no more slack than this is binding."""
_FLOAT32_ERROR = 1e-6
"""The relative error of a Hessian that was summed in 32-bit floats."""
_MAX_STEPS, _STEPS_PER_HESSIAN, _MAX_PIVOTS = 200, 10, 15


class LinearMap(Protocol):
    """A matrix of loans × columns. Its first column, for the intercept, is all ones."""

    def multiply(self, coefficients: Floats) -> Floats: ...

    def multiply_transposed(self, row_values: Floats) -> Floats: ...

    def compute_gram(self, weights: Floats) -> Floats:
        """Return Xᵀ diag(weights) X, or an estimate of it."""
        ...


@dataclass(frozen=True)
class DenseMatrix:
    """A `LinearMap` that is stored as columns × rows."""

    columns: Floats

    def multiply(self, coefficients: Floats) -> Floats:
        return coefficients @ self.columns

    def multiply_transposed(self, row_values: Floats) -> Floats:
        return self.columns @ row_values

    def compute_gram(self, weights: Floats) -> Floats:
        return (self.columns * weights) @ self.columns.T


@dataclass(frozen=True)
class RidgeLogistic:
    """Minimise Σ weight × log-loss + penalty / 2 × |coefficients|², excluding the intercept."""

    design: LinearMap
    defaults: Bools
    weights: Floats
    penalty: float
    constraints: Floats | None = None
    """constraints @ coefficients[1:] may not be negative."""
    offset: Floats | float = 0.0

    def compute_hessian(self, log_odds: Floats) -> Floats:
        """Return the Hessian of the log-loss, without the penalty."""
        pd = sigmoid(log_odds)
        return self.design.compute_gram(self.weights * pd * (1 - pd))


def solve(
    problem: RidgeLogistic,
    start: Floats,
    hessian: Floats | None = None,
    tolerance: float = SEARCH_TOLERANCE,
) -> Floats:
    """Return the intercept and weights. Pass a `hessian` from near `start` to reuse it."""
    ridge = np.r_[0.0, np.full(len(start) - 1, problem.penalty)]
    constrained = problem.constraints is not None and len(problem.constraints) > 0
    coefficients = start.copy()
    log_odds = problem.design.multiply(coefficients) + problem.offset
    direction, last_gradient, last_gain = np.zeros(len(start)), np.zeros(len(start)), np.inf
    for step in range(_MAX_STEPS):
        if step % _STEPS_PER_HESSIAN == 0:
            if step or hessian is None:
                hessian = problem.compute_hessian(log_odds)
            newton_step, last_gain = _NewtonStep(hessian, ridge, problem.constraints), np.inf
        residuals = problem.weights * (problem.defaults - sigmoid(log_odds))
        gradient = problem.design.multiply_transposed(residuals) - ridge * coefficients
        newton = newton_step(gradient, coefficients)
        gain = float(newton @ gradient)
        if step == 0 and not newton_step.is_feasible(coefficients):
            coefficients += newton
            log_odds += problem.design.multiply(newton)
            continue
        if gain <= tolerance:
            break
        # Polak–Ribière update. Under constraints, a conjugate direction could be infeasible.
        beta = 0.0 if constrained else max(0.0, float(gain - newton @ last_gradient) / last_gain)
        direction = newton + beta * direction
        last_gradient, last_gain = gradient, gain
        log_odds_step = problem.design.multiply(direction)
        penalty_slope, penalty_curvature = (
            ridge * coefficients @ direction,
            ridge * direction @ direction,
        )
        length = _find_step_length(
            problem, log_odds, log_odds_step, penalty_slope, penalty_curvature
        )
        length = min(max(length, 0.0), 1.0) if constrained else length
        coefficients += length * direction
        log_odds += length * log_odds_step
        if abs(length) * gain <= tolerance:
            break
    return coefficients


def add_penalty(hessian: Floats, ridge: Floats) -> Floats:
    """Return `hessian` plus diag(`ridge`), with jitter that keeps it positive definite."""
    result = hessian.copy()
    result.flat[:: len(ridge) + 1] += ridge + _FLOAT32_ERROR * np.trace(hessian) + 1e-12
    return result


def compute_covariance(hessian: Floats, ridge: Floats) -> Floats:
    """Return the posterior covariance of the coefficients, with `ridge` as the prior precision."""
    # LAPACK fills one triangle, and leaves the zeros of the Cholesky factor in the other.
    upper = dpotri(np.linalg.cholesky(add_penalty(hessian, ridge)).T, overwrite_c=True)[0]
    result: Floats = upper.T + upper
    np.fill_diagonal(result, upper.diagonal())
    return result


class _NewtonStep:
    """Constrained Newton steps for a fixed Hessian."""

    def __init__(self, hessian: Floats, ridge: Floats, constraints: Floats | None) -> None:
        self._cholesky_factor = np.linalg.cholesky(add_penalty(hessian, ridge))
        rows = np.empty((0, len(ridge) - 1)) if constraints is None else constraints
        self._constraints = np.c_[np.zeros(len(rows)), rows]
        self._normals = self._whiten(self._constraints.T)
        self._normal_gram = self._normals.T @ self._normals
        self._binding: Bools | None = None

    def is_feasible(self, coefficients: Floats) -> bool:
        return bool((self._constraints @ coefficients >= -BINDING_SLACK).all())

    def __call__(self, gradient: Floats, coefficients: Floats) -> Floats:
        step = self._whiten(gradient)
        if len(self._constraints):
            step += self._normals @ self._compute_multipliers(step, coefficients)
        result: Floats = solve_triangular(
            self._cholesky_factor, step, trans=1, lower=True, check_finite=False
        )
        return result

    def _compute_multipliers(self, step: Floats, coefficients: Floats) -> Floats:
        """Solve the dual of the constrained step, a non-negative least-squares problem.

        The active set changes little between steps, so warm-started block pivoting (Júdice and
        Pires) needs few solves. If it does not converge, fall back to NNLS.
        """
        current_slack = self._constraints @ coefficients
        slack = current_slack + step @ self._normals
        binding = (
            (current_slack <= BINDING_SLACK) & (slack < 0)
            if self._binding is None
            else self._binding
        )
        for _ in range(_MAX_PIVOTS):
            multipliers = np.zeros(len(slack))
            if binding.any():
                gram = self._normal_gram[binding][:, binding]
                _, multipliers[binding], singular = dposv(gram, -slack[binding])
                if singular:
                    break
            next_slack = slack + self._normal_gram @ multipliers
            violations = np.where(binding, multipliers < 0, next_slack < -BINDING_SLACK / 100)
            if not violations.any() and abs(next_slack[binding]).max(initial=0) < BINDING_SLACK:
                self._binding = binding
                return multipliers
            binding = binding ^ violations
        target = step + self._cholesky_factor.T @ coefficients
        solution: Floats = nnls(self._normals, -target, maxiter=100 * len(self._normals))[0]
        self._binding = solution > 0
        return solution

    def _whiten(self, values: Floats) -> Floats:
        result: Floats = solve_triangular(
            self._cholesky_factor, values, lower=True, check_finite=False
        )
        return result


def _find_step_length(
    problem: RidgeLogistic,
    log_odds: Floats,
    log_odds_step: Floats,
    penalty_slope: float,
    penalty_curvature: float,
) -> float:
    """Return the step length that minimises the objective, by bracketed Newton iteration."""
    weighted = problem.weights * log_odds_step
    length, low, high = 0.0, -np.inf, np.inf
    for _ in range(50):
        pd = sigmoid(log_odds + length * log_odds_step)
        slope = weighted @ (pd - problem.defaults) + penalty_slope + length * penalty_curvature
        curvature = float((weighted * log_odds_step) @ (pd * (1 - pd))) + penalty_curvature
        low, high = (length, high) if slope < 0 else (low, length)
        max_update = 4 * max(abs(length), 1.0)
        update = float(np.clip(-slope / max(curvature, 1e-300), -max_update, max_update))
        next_length = length + update if low <= length + update <= high else (low + high) / 2
        length, distance = next_length, abs(next_length - length)
        if distance <= 0.05 * abs(length):
            break
    return length
