"""Three quantile curves of stopping distance that do not cross."""

import cvxpy as cp
import matplotlib.pyplot as plt
import numpy as np
from cars import distance, speed

import cvxkernel as ck

# The curves are constrained on a grid, so the grid is part of the Gram matrix.
grid, taus, n = np.linspace(4, 25, 22), [0.1, 0.5, 0.9], len(speed)
K = ck.Gram(np.concatenate([speed, grid]), ck.Matern(length_scale=15, nu=2.5))
c, b = cp.Variable((n + len(grid), 3)), cp.Variable((1, 3))
curves = K @ c + b

fit = sum(cp.sum(ck.pinball(curves[:n, k], distance, tau=tau)) for k, tau in enumerate(taus))
ordered = curves[n:, :-1] <= curves[n:, 1:]
solution = ck.solve(cp.Problem(cp.Minimize(fit + 0.001 * ck.kernel_quad(c, K)), [ordered]))
print(solution)

plt.scatter(speed, distance, s=10, color="0.3")
plt.plot(grid, solution.predict(grid, expr=curves), label=[f"tau = {tau}" for tau in taus])
plt.legend()
plt.savefig("quantiles.png")
