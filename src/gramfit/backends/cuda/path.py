"""Every fold and every value of C as one batch. Each problem starts from zero, so none waits for another."""

import numpy as np
import torch
from torch import Tensor

from gramfit.backends.cuda.decomposition import Request, estimate_problem_bytes
from gramfit.backends.cuda.device import download, get_torch_dtype
from gramfit.backends.cuda.kernel_matrix import CudaKernelMatrix
from gramfit.backends.cuda.scheduler import submit_request
from gramfit.backends.kernel_scale import select_path_dtype
from gramfit.qp.kkt import check_optimality
from gramfit.qp.options import SolverOptions
from gramfit.qp.tasks import PathProblem, PathSolution
from gramfit.utils.threads import generate_slices
from gramfit.utils.typing import Floats, FloatType

_MAX_RESTARTS = 30
_MAX_REQUEST_PROBLEMS = 2**12


def _add_products(matrix: CudaKernelMatrix, dtype: FloatType, changes: Tensor, gradient: Tensor) -> None:
    """gradient[p] += K @ changes[p], from the nonzero changes of each problem p."""
    problem_count, sample_count = changes.shape
    is_changed = changes != 0
    column_counts = is_changed.sum(dim=1)
    row_indices = matrix.device_indices.repeat(problem_count)
    positions = is_changed.ravel().nonzero()[:, 0]
    if len(positions):
        matrix.create_launcher(matrix, dtype).accumulate_products(
            row_indices,
            torch.arange(0, changes.numel() + 1, sample_count, device=changes.device),
            sample_count,
            row_indices[positions],
            column_counts.cumsum(dim=0) - column_counts,
            column_counts.int(),
            changes.ravel()[positions].to(get_torch_dtype(dtype)),
            matrix.upload_constants(dtype, problem_count),
            gradient,
        )


def _solve_problems(
    matrix: CudaKernelMatrix, path: PathProblem, dtype: FloatType, bound_factors: Floats, options: SolverOptions
) -> tuple[Floats, Floats]:
    """Return the coefficients and intercepts for the unit problem's bounds times each row of `bound_factors`."""
    device = matrix.layout.device
    unit_problem = path.unit_problem
    with device.activate():
        factors = device.upload(bound_factors)
        gradient = device.upload(-unit_problem.y).repeat(len(factors), 1)
        request = Request(
            matrix,
            dtype,
            gradient,
            dual_coef=torch.zeros_like(gradient),
            lower=factors * device.upload(unit_problem.lower),
            upper=factors * device.upload(unit_problem.upper),
            epsilon=unit_problem.epsilon,
            sign_group_count=1,
            tol=0.99 * path.criteria.tol,  # the check below rounds differently
            remaining_steps=np.full(len(factors), float(path.criteria.get_max_steps(len(matrix)))),
            shrinking=True,
            monitor=lambda *_: options.is_past_deadline(),
        )
    # Shrunk samples have a stale gradient, so the problems restart until none of them moves.
    for _ in range(_MAX_RESTARTS):
        with device.activate():
            previous_coef = request.dual_coef.clone()
        previous_steps = request.remaining_steps.copy()
        submit_request(request, options.memory_budget)
        if np.array_equal(previous_steps, request.remaining_steps):
            break
        with device.activate():
            _add_products(matrix, dtype, request.dual_coef - previous_coef, gradient)
        if options.is_past_deadline():
            break
    with device.activate():
        dual_coef = download(request.dual_coef)
        outputs = download(gradient) + unit_problem.y
    intercepts = np.full(len(dual_coef), np.nan)
    for index, factors_row in enumerate(bound_factors):
        kkt = check_optimality(unit_problem.scale_bounds(factors_row), dual_coef[index], outputs[index])
        if path.criteria.is_acceptable(kkt.violation, steps_exhausted=request.remaining_steps[index] <= 0):
            intercepts[index] = kkt.intercept
        else:
            dual_coef[index] = 0
    return dual_coef, intercepts


def solve_path(matrix: CudaKernelMatrix, path: PathProblem, options: SolverOptions) -> PathSolution:
    """See `Backend.solve_path`."""
    shape = (len(path.fold_weights), len(path.C_values))
    dual_coef = np.zeros((shape[0] * shape[1], len(matrix)))
    intercepts = np.full(len(dual_coef), np.nan)
    dtype = select_path_dtype(matrix, path)
    if dtype is not None and len(matrix):
        fold_indices, C_indices = np.unravel_index(np.arange(len(dual_coef)), shape)
        problems_per_request = options.memory_budget // estimate_problem_bytes(len(matrix), dtype)
        for problems in generate_slices(len(dual_coef), min(max(problems_per_request, 1), _MAX_REQUEST_PROBLEMS)):
            if not options.is_past_deadline():
                bound_factors = path.fold_weights[fold_indices[problems]] * path.C_values[C_indices[problems], None]
                dual_coef[problems], intercepts[problems] = _solve_problems(matrix, path, dtype, bound_factors, options)
    return PathSolution(dual_coef.reshape(*shape, len(matrix)), intercepts.reshape(shape))
