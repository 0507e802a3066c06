"""A new loss, from its definition to a tuned comparison and a saved model."""

import cvxpy as cp
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import cvxkernel as ck
from cvxkernel.estimators import KernelClassifierCV


@ck.loss(targets="labels")
def rounded_hinge(z, y, *, width=0.5):
    return cp.huber(cp.pos(1 - cp.multiply(y, z)), width) / (2 * width)


ck.plot.loss(rounded_hinge).figure.savefig("rounded_hinge.png")

X, X_test, y, y_test = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)
scaler = StandardScaler().fit(X)
ax = None
for loss in (ck.hinge, ck.logistic, rounded_hinge):
    model = KernelClassifierCV(loss).fit(scaler.transform(X), y)
    accuracy = model.score(scaler.transform(X_test), y_test)
    print(f"{loss}: C = {model.C_:.3g}, accuracy {accuracy:.3f}, certified {model.certificate_.ok}")
    ax = ck.plot.path(model, ax=ax)
ax.figure.savefig("comparison.png")
ck.save(model, "rounded_hinge.cvxk")
