"""Every public estimator documents each of its parameters, and those of its methods, in numpydoc format."""

import inspect

import pytest
from numpydoc.docscrape import NumpyDocString
from sklearn.base import BaseEstimator

import gramfit

EXPORTS = [getattr(gramfit, name) for name in gramfit.__all__]
ESTIMATOR_TYPES = [export for export in EXPORTS if inspect.isclass(export) and issubclass(export, BaseEstimator)]
METHODS = {
    method.__qualname__: method
    for estimator_type in ESTIMATOR_TYPES
    for name, method in inspect.getmembers(estimator_type, inspect.isroutine)
    # scikit-learn generates the `set_*_request` methods.
    if not name.startswith("_") and not name.endswith("_request") and method.__module__.startswith("gramfit")
}


def assert_parameters_are_documented(documented):
    entries = NumpyDocString(inspect.getdoc(documented) or "")["Parameters"]
    expected_names = [name for name in inspect.signature(documented).parameters if name != "self"]
    assert [entry.name.lstrip("*") for entry in entries] == expected_names
    assert [entry.name for entry in entries if not (entry.type and entry.desc)] == []


def test_all_estimators_and_their_methods_are_collected():
    assert len(ESTIMATOR_TYPES) == 13
    assert {"BaseSVM.fit", "BaseSVC.predict_proba", "LinearNeuron.fit"} <= METHODS.keys()


@pytest.mark.parametrize("estimator_type", ESTIMATOR_TYPES, ids=lambda estimator_type: estimator_type.__name__)
def test_every_estimator_parameter_is_documented_in_signature_order(estimator_type):
    assert_parameters_are_documented(estimator_type)


@pytest.mark.parametrize("name", METHODS)
def test_every_method_documents_its_parameters_and_result(name):
    assert_parameters_are_documented(METHODS[name])
    assert NumpyDocString(inspect.getdoc(METHODS[name]))["Returns"]
