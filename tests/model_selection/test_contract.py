"""scikit-learn's estimator checks, with no expected failures."""

from sklearn.utils.estimator_checks import parametrize_with_checks

from gramfit import AutoSVC, AutoSVR


@parametrize_with_checks([AutoSVC(), AutoSVR()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)
