"""The baseline for `gramfit fit`: a typical pandas and scikit-learn script. It writes no report."""

import sys

import joblib
import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC

input_path, target, model_path = sys.argv[1:]
X = pd.read_csv(input_path)
y = X.pop(target)
X, X_test, y, y_test = train_test_split(X, y, test_size=0.2, stratify=y, random_state=0)
encoder = make_column_transformer(
    (make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector(dtype_include="number")),
    (OneHotEncoder(handle_unknown="ignore", sparse_output=False), make_column_selector(dtype_exclude="number")),
)
base_gamma = 1 / encoder.fit_transform(X).var(axis=0).sum()
grid = {"svc__C": 4.0 ** np.arange(-1, 5), "svc__gamma": base_gamma * 4.0 ** np.arange(-3, 3)}
search = GridSearchCV(make_pipeline(encoder, SVC(cache_size=2000)), grid, cv=5, n_jobs=2, verbose=2).fit(X, y)
joblib.dump(search.best_estimator_, model_path)
print(search.score(X_test, y_test))
