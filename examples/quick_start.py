"""Declare (P), generate (D), and check the solvers' multipliers."""

import cvxpy as cp
from cars import distance, speed

import cvxkernel as ck

K = ck.Gram(speed, ck.RBF(gamma=0.02))
c, b = cp.Variable(len(speed)), cp.Variable()
loss = ck.epsilon_insensitive(K @ c + b, distance, eps=10)
problem = cp.Problem(cp.Minimize(cp.sum(loss) + 0.01 / 2 * ck.kernel_quad(c, K)))

print(ck.dual(problem), ck.regularity(problem), ck.cross_check(problem), sep="\n\n")

solution = ck.solve(problem)
print("", solution, solution.certificate, sep="\n")
print(f"\nAt 21 mph a car stops in {solution.predict([21])[0]:.0f} ft.")
