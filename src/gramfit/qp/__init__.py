"""The quadratic program of every SVM, its KKT check and its stopping rules, shared by solvers and back ends."""
