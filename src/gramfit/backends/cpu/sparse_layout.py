"""Narrow or mostly zero samples as CSR: one fused loop computes the product, the kernel value and the sum.

A panel of samples is unpacked so that each feature fills one `SimdVector`. Every stored value of another sample
then costs one multiply-add, and the kernel value never leaves the registers.
"""

import numpy as np
from scipy import sparse

from gramfit.backends.cpu.layout import LAPLACIAN, CpuLayout, FormulaConstants, MatrixFactory, evaluate_kernel
from gramfit.kernels.standard import CenteredFormula, KernelFamily
from gramfit.utils.jit import as_read_only, jit_nogil
from gramfit.utils.matrices import center_rows
from gramfit.utils.simd import VECTOR_BYTES, compute_abs, create_zero_vector, load_vector, store_vector
from gramfit.utils.threads import generate_row_slices, map_in_threads
from gramfit.utils.typing import Array, Floats, FloatType, Indices, Matrix

_CACHE_LINE_BYTES = 64
_MAX_L1_CACHE_FEATURES = 80
_MAX_LANE_COUNT = VECTOR_BYTES // 4
_KERNEL_FUNCTION_COST = 10


# These are on the path of a one-row prediction, and Numba dispatches on plain tuples faster than on named ones.
# The int64 row starts, the uint32 feature indices and the values.
type _CsrArrays = tuple[Array, Array, Floats]
# The CSR arrays, the row terms of all their rows, and the indices of the selected rows.
type _Samples = tuple[Array, Array, Floats, Floats, Indices]


@jit_nogil
def _count_nonzero(X: Floats, row_indices: Indices, center: Floats, counts: Array) -> None:
    for i in range(len(row_indices)):
        row = row_indices[i]
        count = 0
        for feature in range(len(center)):
            count += X[row, feature] != center[feature]  # a Boolean is added to avoid a branch
        counts[i] = count


@jit_nogil
def _compress_rows(
    X: Floats, row_indices: Indices, center: Floats, row_starts: Array, features: Array, values: Floats
) -> None:
    for i in range(len(row_indices)):
        row = np.uint64(row_indices[i])
        k = np.uint64(row_starts[i])
        feature = np.uint64(0)
        # Writing every value, and advancing only past the nonzero ones, avoids an unpredictable branch.
        while k < np.uint64(row_starts[i + 1]):
            features[k] = feature
            values[k] = X[row, feature] - center[feature]
            k += np.uint64(X[row, feature] != center[feature])
            feature += np.uint64(1)


@jit_nogil
def _compute_row_moments(
    csr: _CsrArrays,
    center: Floats,
    center_mean: float,
    squared_norms: Floats,
    center_products: Floats,
    row_sums: Floats,
    deviation_products: Floats,
    l1_norms: Floats,
) -> None:
    row_starts, features, values = csr
    for i in range(len(row_starts) - 1):
        squared_norm = center_product = row_sum = deviation_product = l1_norm = 0.0
        for k in range(np.uint64(row_starts[i]), np.uint64(row_starts[i + 1])):
            u = values[k]
            c = center[features[k]]
            squared_norm += u * u
            center_product += u * c
            row_sum += u
            l1_norm += abs(u)
            deviation_product += u * (c - center_mean)
        squared_norms[i] = squared_norm
        center_products[i] = center_product
        row_sums[i] = row_sum
        deviation_products[i] = deviation_product
        l1_norms[i] = l1_norm


@jit_nogil
def _evaluate_panels(
    constants: FormulaConstants,
    rows: _Samples,
    columns: _Samples,
    scratch: Floats,
    panel_offsets: Array,
    used_features: Array,
    coef: Floats,
    product: Floats,
    block: Floats,
    block_offset: int,
) -> None:
    """Add K @ coef to `product` or, if `coef` is empty, write Kᵀ to `block` from column `block_offset`.

    `panel_offsets` maps each feature to its vector in the panel. It must be all zeros, and is left so.
    """
    row_starts, row_features, row_values, row_terms, row_indices = rows
    column_starts, column_features, column_values, column_terms, column_indices = columns
    scale = constants.scale
    panel = scratch[np.intp(-scratch.ctypes.data % np.uint64(_CACHE_LINE_BYTES)) // scratch.itemsize :]
    lane_count = VECTOR_BYTES // panel.itemsize
    # The panel holds a vector of zeros (for the features that its rows lack), the row terms, and then the features.
    store_vector(panel, 0, 0.0)
    for start in range(0, len(row_indices), lane_count):
        row_count = min(lane_count, len(row_indices) - start)
        panel_size = 2 * lane_count
        store_vector(panel, lane_count, 0.0)
        for lane in range(row_count):
            i = row_indices[start + lane]
            panel[lane_count + lane] = row_terms[i]
            for k in range(np.uint64(row_starts[i]), np.uint64(row_starts[i + 1])):
                if panel_offsets[row_features[k]] == 0:
                    panel_offsets[row_features[k]] = panel_size
                    used_features[panel_size // lane_count - 2] = row_features[k]
                    store_vector(panel, panel_size, 0.0)
                    panel_size += lane_count
                panel[panel_offsets[row_features[k]] + np.uint32(lane)] = scale * row_values[k]

        total = create_zero_vector(panel)
        for column in range(len(column_indices)):
            j = np.uint64(column_indices[column])
            t = create_zero_vector(panel)
            entries = range(np.uint64(column_starts[j]), np.uint64(column_starts[j + np.uint64(1)]))
            if constants.family == LAPLACIAN:
                for k in entries:
                    u = load_vector(panel, panel_offsets[column_features[k]])
                    v = scale * column_values[k]
                    t = t + (compute_abs(u) - compute_abs(u - v) + abs(v))
            else:
                for k in entries:
                    t = t + load_vector(panel, panel_offsets[column_features[k]]) * column_values[k]
            K = evaluate_kernel(constants, t, load_vector(panel, lane_count), column_terms[j])
            if len(coef):
                total = total + K * coef[column]
            else:
                store_vector(block, column * block.shape[1] + block_offset + start, K)
        if len(coef):
            store_vector(panel, lane_count, total)
            for lane in range(row_count):
                product[start + lane] += panel[lane_count + lane]
        for used_index in range(panel_size // lane_count - 2):
            panel_offsets[used_features[used_index]] = 0


@jit_nogil
def _add_weighted_rows(csr: _CsrArrays, indices: Indices, coef: Floats, out: Floats) -> None:
    row_starts, features, values = csr
    for i in range(len(indices)):
        for k in range(np.uint64(row_starts[indices[i]]), np.uint64(row_starts[indices[i] + 1])):
            out[features[k]] += coef[i] * values[k]


@jit_nogil
def _add_projections(csr: _CsrArrays, indices: Indices, direction: Floats, out: Floats) -> None:
    row_starts, features, values = csr
    for i in range(len(indices)):
        total = 0.0
        for k in range(np.uint64(row_starts[indices[i]]), np.uint64(row_starts[indices[i] + 1])):
            total += direction[features[k]] * values[k]
        out[i] += total


def _compress_dense(X: Floats, row_indices: Indices, center: Floats) -> _CsrArrays:
    X = as_read_only(X)
    chunks = generate_row_slices(len(row_indices), len(center))
    counts = np.zeros(len(row_indices) + 1, np.int64)
    if len(chunks) == 1:
        _count_nonzero(X, row_indices, center, counts[1:])
    else:
        map_in_threads(lambda chunk: _count_nonzero(X, row_indices[chunk], center, counts[1:][chunk]), chunks)
    row_starts = np.add.accumulate(counts)
    features = np.empty(row_starts[-1], np.uint32)
    values = np.empty(len(features))
    if len(chunks) == 1:
        _compress_rows(X, row_indices, center, row_starts, features, values)
    else:
        map_in_threads(
            lambda chunk: _compress_rows(X, row_indices[chunk], center, row_starts[chunk.start :], features, values),
            chunks,
        )
    return row_starts, features, values


def _compress_sparse(X: sparse.csr_array, row_indices: Indices, center: Floats) -> _CsrArrays:
    U: sparse.csr_array = center_rows(X if len(row_indices) == X.shape[0] == 1 else X[row_indices], center)
    U.sort_indices()
    return U.indptr.astype(np.int64), U.indices.astype(np.uint32), U.data.copy()


def estimate_product_cost(feature_count: int, stored_count: float) -> float:
    """Return the multiply-adds for a product of samples with `stored_count` values. Wide panels exceed the L1 cache."""
    return stored_count * (1.0 if feature_count <= _MAX_L1_CACHE_FEATURES else 2.5)


class SparseLayout(CpuLayout):
    is_fused = True

    def __init__(self, X: Matrix, row_indices: Indices, center: Floats, matrix_factory: MatrixFactory) -> None:
        super().__init__(X, row_indices, center, matrix_factory)
        feature_count = len(center)
        if isinstance(X, np.ndarray):
            self._csr = _compress_dense(X, row_indices, center)
        else:
            self._csr = _compress_sparse(X, row_indices, center)
        row_starts, _, values = self._csr
        row_count = len(row_indices)
        self.squared_norms = np.empty(row_count)
        self.center_products = np.empty(row_count)
        self.row_sums = np.empty(row_count)
        self.deviation_products = np.empty(row_count)
        self._l1_norms = np.empty(row_count)
        _compute_row_moments(
            self._csr,
            center,
            float(np.add.reduce(center)) / feature_count,
            self.squared_norms,
            self.center_products,
            self.row_sums,
            self.deviation_products,
            self._l1_norms,
        )

        stored_count = len(values) / max(row_count, 1)
        self.entry_cost = estimate_product_cost(feature_count, stored_count) + _KERNEL_FUNCTION_COST
        self.tile_shape = (256, max(256, min(4096, int(4e6 / self.entry_cost))))
        # A panel holds only the features that its rows use.
        self._max_panel_features = feature_count
        if feature_count > 1024:
            largest_counts = np.sort(np.diff(row_starts))[-_MAX_LANE_COUNT:]
            self._max_panel_features = min(feature_count, int(largest_counts.sum()))

    def compute_row_terms(self, formula: CenteredFormula) -> Floats:
        if formula.family is KernelFamily.LAPLACIAN:
            return formula.term_weight * self._l1_norms
        return super().compute_row_terms(formula)

    def get_centered_rows(self, indices: Indices) -> Matrix:
        row_starts, features, values = self._csr
        feature_count = len(self.center)
        if max(len(values), feature_count) < 2**31:  # SciPy would copy `features` to match int64 starts
            row_starts = row_starts.astype(np.int32)
            features = features.view(np.int32)
        U = sparse.csr_array((values, features, row_starts), shape=(len(self), feature_count))
        # Sparse input becomes dense only if that takes no more memory.
        min_dense_fraction = 0.25 if isinstance(self.X, np.ndarray) else 2 / 3
        if len(values) < min_dense_fraction * len(self) * feature_count:
            return U[indices]
        dense = np.empty((len(indices), feature_count))
        for chunk in generate_row_slices(len(indices), feature_count):
            U[indices[chunk]].toarray(out=dense[chunk])
        return dense

    def combine_rows(self, indices: Indices, coef: Floats) -> Floats:
        total = np.zeros(len(self.center))
        _add_weighted_rows(self._csr, indices, coef, total)
        return total

    def add_projections(self, indices: Indices, direction: Floats, out: Floats) -> None:
        _add_projections(self._csr, indices, direction, out)

    def prepare_columns(self, indices: Indices, terms: Floats, dtype: FloatType) -> _Samples:
        return (*self._csr, terms, indices)

    def fill_tile(
        self, constants: FormulaConstants, indices: Indices, terms: Floats, columns: _Samples, out: Floats, offset: int
    ) -> None:
        rows = (*self._csr, terms, indices)
        no_coef = np.empty(0, out.dtype)
        _evaluate_panels(constants, rows, columns, *self._allocate_panel(no_coef), no_coef, np.empty(0), out, offset)

    def add_tile_product(
        self, constants: FormulaConstants, indices: Indices, terms: Floats, columns: _Samples, coef: Floats, out: Floats
    ) -> None:
        rows = (*self._csr, terms, indices)
        no_block = np.empty((0, 0), coef.dtype)
        _evaluate_panels(constants, rows, columns, *self._allocate_panel(coef), coef, out, no_block, 0)

    def _allocate_panel(self, like: Floats) -> tuple[Floats, Array, Array]:
        """Return the `scratch`, `panel_offsets` and `used_features` of `_evaluate_panels`."""
        # The three further vectors are the zeros, the row terms, and slack for the alignment.
        scratch = np.empty((self._max_panel_features + 3) * VECTOR_BYTES // like.itemsize, like.dtype)
        return scratch, np.zeros(len(self.center), np.uint32), np.empty(self._max_panel_features, np.uint32)
