"""Few-shot learning on the digits: a network trained through the fit of its last layer.

A task is five random digits with three labelled images of each. Test tasks are drawn from
images that training never sees.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets

import esljax as esl

WAYS, SHOTS, QUERIES, TASKS, FEATURES = 5, 3, 5, 16, 12
SUPPORT_LABELS = np.arange(WAYS).repeat(SHOTS)
QUERY_LABELS = np.arange(WAYS).repeat(QUERIES)


def ridge_head(features, weight):
    # Targets of this size give scores that suit a softmax.
    targets = 5 * np.eye(WAYS)[SUPPORT_LABELS]
    return esl.ridge(features, targets, alpha=1.0, sample_weight=weight)


def logistic_head(features, weight):
    return esl.logistic(features, SUPPORT_LABELS, alpha=0.05, sample_weight=weight)


def lda_head(features, weight):
    return esl.lda(features, SUPPORT_LABELS, shrinkage=0.8, sample_weight=weight)


def draw_tasks(rng, images, digits):
    """Support images, their weights, and query images. The first task has no usable row."""
    rows = np.array(
        [
            [
                rng.choice(
                    np.flatnonzero(digits == digit), SHOTS + QUERIES, replace=False
                )
                for digit in rng.permutation(10)[:WAYS]
            ]
            for _ in range(TASKS)
        ]
    )
    support, queries = (
        images[part.reshape(TASKS, -1)] for part in np.split(rows, [SHOTS], axis=2)
    )
    weight = np.ones(support.shape[:2], np.float32)
    weight[0] = 0
    return support, weight, queries


def episode(network, tasks, head, dtype):
    """The mean loss and accuracy on the queries, over the tasks whose fit succeeded."""

    def task(support, weight, queries):
        support, queries = (
            jax.vmap(network)(x).astype(dtype) for x in (support, queries)
        )
        model = head(support, weight)
        scores = jnp.where(model.ok, jax.vmap(model)(queries), 0)
        loss = optax.softmax_cross_entropy_with_integer_labels(scores, QUERY_LABELS)
        return loss.mean(), (scores.argmax(axis=1) == QUERY_LABELS).mean(), model.ok

    loss, accuracy, ok = jax.vmap(task)(*tasks)
    return loss.mean(where=ok), (accuracy.mean(where=ok), (~ok).sum())


def train(head, dtype, n_steps):
    digits = datasets.load_digits()
    images, rng = digits.data.astype(np.float32) / 16, np.random.default_rng(0)
    seen = rng.random(len(images)) < 0.6
    test = [draw_tasks(rng, images[~seen], digits.target[~seen]) for _ in range(8)]
    network = eqx.nn.MLP(64, FEATURES, 64, 1, dtype=jnp.float32, key=jax.random.key(0))
    optimizer, traces = optax.adam(3e-3), []
    state = optimizer.init(eqx.filter(network, eqx.is_array))

    @eqx.filter_jit
    def step(network, state, tasks):
        traces.append(None)
        gradient, (accuracy, failed) = eqx.filter_grad(episode, has_aux=True)(
            network, tasks, head, dtype
        )
        updates, state = optimizer.update(gradient, state)
        size = optax.tree.norm(gradient)
        return eqx.apply_updates(network, updates), state, (accuracy, failed, size)

    def test_accuracy():
        return np.mean([step(network, state, tasks)[2][0] for tasks in test])

    before, records = test_accuracy(), []
    for _ in range(n_steps):
        tasks = draw_tasks(rng, images[seen], digits.target[seen])
        network, state, record = step(network, state, tasks)
        records.append(record)
    _, failed, sizes = np.array(records).T
    return {
        "before": before,
        "after": test_accuracy(),
        "traces": len(traces),
        "failed": int(failed.sum()),
        "finite": bool(np.isfinite(sizes).all()),
    }


RUNS = (
    (ridge_head, jnp.float32),
    (ridge_head, jnp.bfloat16),
    (logistic_head, jnp.float32),
    (lda_head, jnp.bfloat16),
)


def main(runs=RUNS, n_steps=200):
    results = []
    for head, dtype in runs:
        result = train(head, dtype, n_steps)
        print(
            f"{head.__name__}, {dtype.__name__} features: accuracy on unseen tasks "
            f"{result['before']:.2f} -> {result['after']:.2f}; {result['traces']} trace; "
            f"{result['failed']} failed tasks; gradients finite: {result['finite']}"
        )
        results.append(result)
    return results


if __name__ == "__main__":
    main()
