"""A pytest plugin that replaces scikit-learn's estimators with gramfit's, before its tests are collected."""

import inspect
import re

from sklearn import linear_model, svm

import gramfit

SVM_NAMES = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"]
REPLACED_NAME_PATTERN = re.compile(rf"\b({'|'.join(SVM_NAMES)}|LinearRegression)\b")


def pytest_configure():
    for name in SVM_NAMES:
        setattr(svm, name, getattr(gramfit, name))
    linear_model.LinearRegression = gramfit.LinearNeuron


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if REPLACED_NAME_PATTERN.search(inspect.getsource(item.function))]
