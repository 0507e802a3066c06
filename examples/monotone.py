"""A fit of stopping distance that is made to rise with speed, beside one that is not."""

import cvxpy as cp
import matplotlib.pyplot as plt
import numpy as np
from cars import distance, speed

import cvxkernel as ck

grid, n = np.linspace(4, 25, 85), len(speed)
K = ck.Gram(np.concatenate([speed, grid]), ck.RBF(gamma=0.2))
c, b = cp.Variable(n + len(grid)), cp.Variable()
f = K @ c + b
cost = cp.Minimize(cp.sum(ck.huber(f[:n], distance, delta=15)) + 0.05 * ck.kernel_quad(c, K))

plt.scatter(speed, distance, s=10, color="0.3")
for name, constraints in {"free": [], "monotone": [cp.diff(f[n:]) >= 0]}.items():
    solution = ck.solve(cp.Problem(cost, constraints))
    print(name, solution)
    plt.plot(grid, solution.predict(grid), label=name)
plt.legend()
plt.savefig("monotone.png")
