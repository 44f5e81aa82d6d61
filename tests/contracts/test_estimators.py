"""scikit-learn's estimator checks for the support vector machines."""

import inspect
import pickle

import numpy as np
import pytest
from oracle import make_noisy_plane
from sklearn import svm
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    check_sample_weight_equivalence_on_dense_data,
    check_sample_weight_equivalence_on_sparse_data,
    parametrize_with_checks,
)

from gramfit import SVC, SVR, EnclosingBall, NuSVC, NuSVR, OneClassSVM
from gramfit.kernels import Linear, Radial

ESTIMATORS = [
    SVC(),
    SVR(intervals=True),
    SVC(kernel="linear"),
    SVR(kernel="linear"),
    SVC(kernel="poly", coef0=1),
    SVC(kernel=Radial(0.5) + 0.1 * Linear()),
    SVC(probability=True),
    NuSVC(),
    NuSVR(),
    OneClassSVM(),
    EnclosingBall(),
]
SAMPLE_WEIGHT_CHECKS = [check_sample_weight_equivalence_on_dense_data, check_sample_weight_equivalence_on_sparse_data]


def get_expected_failures(estimator):
    if isinstance(estimator, NuSVC):
        return {
            "check_class_weight_classifiers": "class weights of 1000 and 0.0001 make nu=0.5 infeasible",
            **{check.__name__: "it needs nu <= 0.35, and runs below" for check in SAMPLE_WEIGHT_CHECKS},
        }
    return {}


@parametrize_with_checks(
    [*ESTIMATORS, SVC(kernel="precomputed"), SVR(kernel="precomputed")],
    expected_failed_checks=get_expected_failures,
    xfail_strict=True,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("check", SAMPLE_WEIGHT_CHECKS)
def test_nu_svc_passes_the_sample_weight_checks_with_a_feasible_nu(check):
    check("NuSVC", NuSVC(nu=0.3))


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_column_names_are_checked(estimator):
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS[:-1], ids=repr)
def test_pickle_and_clone_predict_the_same(estimator):
    X, y, _ = make_noisy_plane()
    model = clone(estimator).fit(X, y)
    expected = model.predict(X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), expected)
    np.testing.assert_array_equal(clone(model).fit(X, y).predict(X), expected)


@pytest.mark.parametrize("estimator_type", [SVC, SVR, NuSVC, NuSVR, OneClassSVM])
def test_parameters_have_scikit_learns_defaults_and_order(estimator_type):
    reference_type = getattr(svm, estimator_type.__name__)
    expected = {name: parameter.default for name, parameter in inspect.signature(reference_type).parameters.items()}
    differing = {name for name, default in expected.items() if estimator_type().get_params()[name] != default}
    assert differing <= {"cache_size", "probability"}
    assert list(inspect.signature(estimator_type).parameters)[: len(expected)] == list(expected)
    assert estimator_type(**reference_type().get_params()).fit(*make_noisy_plane()[:2]).certificate_.converged


def test_grid_search_in_worker_processes_scores_like_scikit_learn():
    X, y, _ = make_noisy_plane(200)
    search, reference_search = (
        GridSearchCV(make_pipeline(StandardScaler(), model), {"svc__C": [0.1, 10]}, n_jobs=n_jobs).fit(X, y)
        for model, n_jobs in [(SVC(), 2), (svm.SVC(), 1)]
    )
    np.testing.assert_allclose(
        search.cv_results_["mean_test_score"], reference_search.cv_results_["mean_test_score"], atol=0.006
    )
