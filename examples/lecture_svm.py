"""The soft-margin SVM (17) of Wang's lecture, in stock cvxpy, on two of Fisher's irises."""

import cvxpy as cp
import numpy as np
from sklearn.datasets import load_iris

import cvxkernel as ck

X, species = load_iris(return_X_y=True)
X, y, C = X[50:], np.where(species[50:] == 2, 1, -1), 1.0

w, b, xi = cp.Variable(4), cp.Variable(), cp.Variable(100)
margins = cp.multiply(y, X @ w + b) >= 1 - xi
problem = cp.Problem(cp.Minimize(cp.sum_squares(w) / 2 + C * cp.sum(xi)), [margins, xi >= 0])

dual = ck.dual(problem)
dual.solve(solver=cp.CLARABEL)
dual.recover()
alpha = -y * dual.P.value
print(dual, f"\nw = {w.value}, and sum(alpha y x) = {(alpha * y) @ X}", sep="\n")

solution = ck.solve(problem)
inside, on, outside = np.bincount(solution.margin + 1)
print(f"{outside} samples lie outside the margin, {on} on it and {inside} inside it.\n")
print(solution.certificate)
