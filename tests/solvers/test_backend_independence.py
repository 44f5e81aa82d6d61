"""The solver's routes for a batched back end, which has no dense entry points, run on the CPU's kernel matrices."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from oracle import make_noisy_plane

from gramfit.backends import get_backend
from gramfit.backends.base import Backend
from gramfit.backends.cpu.backend import CpuBackend
from gramfit.kernels import Radial
from gramfit.qp.options import SolverOptions
from gramfit.qp.problem import create_classification_problem
from gramfit.qp.tasks import PathProblem, StoppingCriteria
from gramfit.solvers.certificate import Certificate, combine_certificates
from gramfit.solvers.svm.formulations import solve_c_svc, solve_small_class_pairs
from gramfit.solvers.svm.out_of_fold import compute_out_of_fold_values
from gramfit.solvers.svm.solver import DualSolver

OPTIONS = SolverOptions(memory_budget=2**26)
TOL = 1e-7


class BatchedBackend(CpuBackend):
    cost_model = replace(CpuBackend.cost_model, is_batched=True)
    solve_dense_problems = Backend.solve_dense_problems
    solve_dense_class_pairs = Backend.solve_dense_class_pairs

    def map_problems(self, solve, problems, memory_budget, **hints):
        with ThreadPoolExecutor(5) as pool:
            return list(pool.map(lambda problem: solve(problem, memory_budget), problems))


def create_classification_data(backend, sample_count):
    X, labels, _ = make_noisy_plane(sample_count)
    return backend.create_kernel_matrix(Radial(0.5), X, np.arange(sample_count)), 2.0 * labels - 1


@pytest.mark.parametrize("sample_count", [100, 700])
def test_concurrent_folds_match_sequential_folds_and_leave_the_solver_unchanged(sample_count):
    weights = np.ones(sample_count)
    row_hashes = np.arange(sample_count, dtype=np.uint64)
    results = []
    for backend in get_backend("cpu"), BatchedBackend():
        matrix, signs = create_classification_data(backend, sample_count)
        solver = DualSolver(matrix, OPTIONS)
        solution = solve_c_svc(solver, signs, weights, TOL, None, C=2.0)
        progress = replace(solver.progress)
        _, result = compute_out_of_fold_values(solver, signs, weights, row_hashes, solution, TOL, is_regression=False)
        results.append(result)
    sequential, concurrent = results
    assert solver.progress == progress
    assert len(concurrent.values) == sample_count
    np.testing.assert_array_equal(concurrent.targets, sequential.targets)
    np.testing.assert_allclose(concurrent.values, sequential.values, rtol=0, atol=1e-4)


def test_dense_class_pair_matches_the_general_solver():
    matrix, signs = create_classification_data(get_backend("cpu"), 100)
    class_indices = [np.flatnonzero(signs > 0), np.flatnonzero(signs < 0)]
    support, solution = solve_small_class_pairs(matrix, class_indices, np.ones(100), 2.0, TOL, OPTIONS)[0, 1]
    expected = solve_c_svc(DualSolver(matrix, OPTIONS), signs, np.ones(100), TOL, None, C=2.0)
    assert sorted(support) == np.flatnonzero(expected.dual_coef).tolist()
    np.testing.assert_allclose(solution.outputs, expected.outputs[support], rtol=0, atol=1e-5)
    assert solution.certificate.dual == pytest.approx(expected.certificate.dual)
    batched_matrix, _ = create_classification_data(BatchedBackend(), 100)
    assert solve_small_class_pairs(batched_matrix, class_indices, np.ones(100), 2.0, TOL, OPTIONS) == {}


@pytest.mark.parametrize("sample_count", [200, 1500], ids=["dense", "decomposition"])
def test_path_matches_separate_solves(sample_count):
    matrix, signs = create_classification_data(get_backend("cpu"), sample_count)
    fold_weights = np.where(np.arange(sample_count) % 2 == np.arange(2)[:, None], 0.0, 1.0)
    C_values = np.array([0.1, 1.0, 4.0])
    unit_problem = create_classification_problem(signs, np.ones(sample_count))
    path = PathProblem(unit_problem, fold_weights, C_values, StoppingCriteria(1e-5, 500, 1e-5))
    solutions = matrix.backend.solve_path(matrix, path, OPTIONS)
    for fold, C_index in np.ndindex(2, 3):
        expected = solve_c_svc(DualSolver(matrix, OPTIONS), signs, fold_weights[fold], TOL, None, C=C_values[C_index])
        values = matrix.compute_matvec(solutions.dual_coef[fold, C_index]) + solutions.intercepts[fold, C_index]
        np.testing.assert_allclose(values, expected.outputs + expected.intercept, rtol=0, atol=1e-3)
    timed_out = matrix.backend.solve_path(matrix, path, replace(OPTIONS, deadline=0.0))
    assert np.isnan(timed_out.intercepts).all()


def test_combined_certificate_reports_the_unconverged_problem():
    converged = Certificate(True, violation=0.5, primal=2.0, dual=1.0, convex=True, reason="converged")
    stopped = Certificate(False, violation=0.25, primal=4.0, dual=2.0, convex=True, reason="max_time")
    combined = combine_certificates([converged, stopped])
    assert combined == Certificate(False, violation=0.5, primal=6.0, dual=3.0, convex=True, reason="max_time")
    assert combined.gap == 3.0
