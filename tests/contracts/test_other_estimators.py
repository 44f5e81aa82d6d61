"""scikit-learn's estimator checks for the least-squares and Nyström estimators, with no expected failure."""

import pytest
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

from gramfit import KernelRidge, LinearNeuron, NystroemRidge, NystroemSVC, NystroemSVR

ESTIMATORS = [
    LinearNeuron(),
    LinearNeuron(False, 0.5),
    LinearNeuron(alpha="loo", frequency_weights=True),
    KernelRidge(),
    KernelRidge(kernel="linear"),
    KernelRidge(kernel="poly", fit_intercept=False),
    NystroemSVC(n_components=50),
    NystroemSVC(n_components=30, probability=True),
    NystroemSVR(n_components=100),
    NystroemRidge(n_components=100),
]


@parametrize_with_checks(ESTIMATORS)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_column_names_are_checked(estimator):
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)
