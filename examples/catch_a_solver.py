"""A solver says "optimal", and the cross-check proves it wrong."""

import cvxpy as cp
from cars import distance, speed

import cvxkernel as ck

K = ck.Gram(speed, ck.RBF(gamma=0.02))
c, b = cp.Variable(len(speed)), cp.Variable()
fit = cp.sum(ck.absolute(K @ c + b, distance))
problem = cp.Problem(cp.Minimize(fit + 1e-5 / 2 * ck.kernel_quad(c, K)))

problem.solve(solver=cp.SCS)
print(f"SCS says {problem.status}, with the value {problem.value:.4f}.\n")
print(ck.cross_check(problem, candidates={"plain SCS": {"c": c.value, "b": b.value}}))
