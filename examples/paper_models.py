"""Each model of Bot and Lorenz's paper, with its dual and a cross-check."""

import cvxpy as cp
from cars import distance, speed
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import cvxkernel as ck

X, benign = load_breast_cancer(return_X_y=True)
tumours = ck.Gram(scale(X)[::4], ck.RBF(gamma=1 / 30)), 2 * benign[::4] - 1
cars = ck.Gram(speed, ck.RBF(gamma=0.5)), distance

for title, (K, y), loss, b in [
    ("(D^hl)", tumours, ck.hinge, 0.3),
    ("(7)", tumours, ck.hinge, cp.Variable()),
    ("(D^ghl)", tumours, ck.generalized_hinge.with_params(u=1.5), 0),
    ("(D^svr)", cars, ck.svr_loss.with_params(beta=lambda t: cp.exp(t / 10), eps=5), 0),
    ("(D^el)", cars, ck.extended_loss.with_params(eps=30), 0),
    ("(D^gil)", cars, ck.generalized_insensitive.with_params(kappa=cp.square, eps=5), 0),
    ("(D^il)", cars, ck.epsilon_insensitive.with_params(eps=5), 0),
]:
    c = cp.Variable(len(y))
    problem = cp.Problem(cp.Minimize(cp.sum(loss(K @ c + b, y)) + 0.1 / 2 * ck.kernel_quad(c, K)))
    print(f"{title}: {loss}", ck.dual(problem), ck.cross_check(problem).verdict, "", sep="\n")
