"""Solving on the likely support vectors gives the solution for all samples."""

from dataclasses import replace

import numpy as np
import pytest
from oracle import assert_optimal

from gramfit import SVC, SVR
from gramfit.backends import get_backend
from gramfit.solvers.svm import subsampling
from gramfit.solvers.svm.solver import DualSolver


@pytest.mark.parametrize("candidate_ratio", [1.5, 0.1], ids=["enough candidates", "too few candidates at first"])
@pytest.mark.parametrize("model", [SVC(C=10), SVC(kernel="laplacian", gamma=2), SVR(epsilon=0.25)], ids=repr)
def test_every_sample_satisfies_the_kkt_conditions(model, candidate_ratio, monkeypatch):
    backend = get_backend("cpu")
    monkeypatch.setattr(
        type(backend), "cost_model", replace(backend.cost_model, min_constraint_generation_samples=1000)
    )
    monkeypatch.setattr(subsampling, "_MAX_LANDMARKS", 96)
    monkeypatch.setattr(subsampling, "_CANDIDATES_PER_SUPPORT_VECTOR", candidate_ratio)
    monkeypatch.setattr(subsampling, "_MAX_SUPPORT_FRACTION", 0.6)
    problem_sizes = []
    original_solve = DualSolver.solve

    def record_size_and_solve(solver, *arguments):
        problem_sizes.append(len(solver.matrix))
        return original_solve(solver, *arguments)

    monkeypatch.setattr(DualSolver, "solve", record_size_and_solve)
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 2, (9000, 2))
    y = X.astype(int).sum(axis=1) % 2 if isinstance(model, SVC) else np.sin(3 * X[:, 0]) + rng.normal(size=9000) / 8
    assert_optimal(model.fit(X, y), X, y)
    assert problem_sizes[0] < 1000
