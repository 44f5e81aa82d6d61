"""The back end for `device="cuda"`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gramfit.backends.base import Backend, CostModel, Decomposition, KernelMatrix, KernelScale
from gramfit.backends.centering import find_center
from gramfit.backends.cuda import path as path_solver
from gramfit.backends.cuda.decomposition import Request
from gramfit.backends.cuda.device import download, open_device
from gramfit.backends.cuda.kernel_matrix import CudaKernelMatrix
from gramfit.backends.cuda.launcher import check_kernel, compile_kernel
from gramfit.backends.cuda.layout import CudaRowLayout, choose_layout_class
from gramfit.backends.cuda.samples import load_samples
from gramfit.backends.cuda.scheduler import map_solves, submit_request
from gramfit.backends.cuda.state import Status
from gramfit.backends.kernel_scale import compute_builtin_scale, compute_composite_scale, needs_exact_differences
from gramfit.kernels import Kernel, Scaled
from gramfit.kernels.standard import BinaryKernel, KernelFamily, StandardKernel
from gramfit.qp.options import SolverOptions
from gramfit.qp.tasks import DecompositionTask, PathProblem, PathSolution
from gramfit.utils.typing import Floats, FloatType, Indices, Matrix

# Estimated times on an H100, in multiply-adds of the host: one SMO step, and the launches of one iteration.
_STEP_COST = 7e4
_ITERATION_COST = 1e7
# The arrays that a solve holds on the host and on the device while it waits for its batch.
_WAITING_BYTES_PER_SAMPLE = 256


class CudaDecomposition(Decomposition):
    def __init__(self, matrix: CudaKernelMatrix, dtype: FloatType, memory_budget: int) -> None:
        self.dtype = dtype
        self._matrix = matrix
        self._memory_budget = memory_budget

    def run(self, task: DecompositionTask) -> Floats:
        problem = task.problem
        device = self._matrix.layout.device
        initial_steps = task.progress.step_count
        initial_flops = task.progress.flop_count

        def record_status(status: Status, iteration_count: int) -> bool:
            task.progress.step_count = initial_steps + int(status.step_count[0])
            task.progress.flop_count = (
                initial_flops
                + _ITERATION_COST * iteration_count
                + _STEP_COST * float(status.sequential_step_count[0])
                + self._matrix.entry_cost * float(status.kernel_value_count[0])
            )
            min_up_slope = float(status.min_up_slope[0])
            max_down_slope = float(status.max_down_slope[0])
            if task.is_finished(min_up_slope, max_down_slope):
                return True
            task.progress.report_violation(max_down_slope - min_up_slope)
            return task.should_stop is not None and task.should_stop(int(status.free_count[0]))

        if task.progress.get_reached_limit(task.options):
            return task.dual_coef.copy()
        with device.activate():
            arrays = task.outputs - problem.y, task.dual_coef, problem.lower, problem.upper
            gradient, dual_coef, lower, upper = (device.upload(array[None], np.float64) for array in arrays)
        request = Request(
            self._matrix,
            self.dtype,
            gradient,
            dual_coef,
            lower,
            upper,
            problem.epsilon,
            sign_group_count=len(problem.equality_rhs),
            tol=task.tol,
            remaining_steps=np.array([task.options.max_steps - initial_steps], np.float64),
            shrinking=task.options.shrinking,
            monitor=record_status,
        )
        submit_request(request, self._memory_budget)
        with device.activate():
            return download(dual_coef[0])


class CudaBackend(Backend):
    cost_model = CostModel(
        is_batched=True,
        min_cached_entry_cost=np.inf,
        max_dense_path_samples=0,
        min_constraint_generation_samples=np.inf,
    )

    def __init__(self, device: str) -> None:
        self.device = device
        self.cuda_device = open_device(device)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.device,)

    def check_kernel(self, kernel: Kernel) -> None:
        check_kernel(kernel)

    def load_samples(self, X: Any) -> Any:
        return load_samples(self.cuda_device, X)

    def create_row_layout(self, X: Matrix, row_indices: Indices, center: Floats | None = None) -> CudaRowLayout:
        center = find_center(X, row_indices) if center is None else center
        layout_class = choose_layout_class(X, len(row_indices), self.cuda_device.total_memory)
        with self.cuda_device.activate():
            return layout_class(self, X, row_indices, center)

    def create_kernel_matrix(
        self, kernel: Kernel, X: Matrix | None, row_indices: Indices, center: Floats | None = None
    ) -> CudaKernelMatrix:
        check_kernel(kernel)
        assert X is not None
        return self.create_layout_matrix(self.create_row_layout(X, row_indices, center), kernel)

    def create_layout_matrix(self, layout: CudaRowLayout, kernel: Kernel) -> CudaKernelMatrix:
        with np.errstate(over="ignore", invalid="ignore"):  # the scale reports it
            program = compile_kernel(kernel, layout)
            scale = self._compute_scale(layout, kernel)
        entry_cost = program.structure.estimate_entry_cost(layout)
        return CudaKernelMatrix(self, kernel, scale, entry_cost, program, layout, np.arange(len(layout)))

    def _compute_scale(self, layout: CudaRowLayout, kernel: Kernel) -> KernelScale:
        if isinstance(kernel, Scaled):
            return compute_composite_scale(kernel, [self.create_layout_matrix(layout, kernel.kernel)], kernel.factor)
        if isinstance(kernel, BinaryKernel):
            operands = [self.create_layout_matrix(layout, operand) for operand in (kernel.left, kernel.right)]
            return compute_composite_scale(kernel, operands, 1.0)
        assert isinstance(kernel, StandardKernel)
        if needs_exact_differences(kernel, layout.squared_norms):
            return KernelScale(max_abs_value=1.0, mean_diagonal=1.0, is_float32_safe=False)
        formula = kernel.create_centered_formula(layout.center)
        moments = {KernelFamily.RADIAL: layout.squared_norms, KernelFamily.LAPLACIAN: layout.manhattan_norms}
        row_terms = formula.term_weight * moments.get(formula.family, layout.center_products)
        return compute_builtin_scale(kernel, formula, layout.squared_norms, row_terms)

    def create_decomposition(self, matrix: KernelMatrix, dtype: FloatType, memory_budget: int) -> Decomposition:
        assert isinstance(matrix, CudaKernelMatrix)
        return CudaDecomposition(matrix, dtype, memory_budget)

    def solve_path(self, matrix: KernelMatrix, path: PathProblem, options: SolverOptions) -> PathSolution:
        assert isinstance(matrix, CudaKernelMatrix)
        return path_solver.solve_path(matrix, path, options)

    def map_problems[Problem, Result](
        self,
        solve: Callable[[Problem, int], Result],
        problems: Sequence[Problem],
        memory_budget: int,
        *,
        sample_count: float | None = None,
        entry_cost: float = 0.0,
        shares_cache: bool = False,
    ) -> list[Result]:
        max_count = int(memory_budget / (_WAITING_BYTES_PER_SAMPLE * sample_count)) if sample_count else len(problems)
        return map_solves(solve, problems, memory_budget, max_count)
