"""Trains a bag of embeddings with JAX."""

from pathlib import Path

import jax
import jax.numpy as jnp
import sql_loader

Batch = dict[str, jax.Array]


def loss_of(table: jax.Array, batch: Batch) -> jax.Array:
    scores = (table[batch["padded"]] * batch["padded__mask"]).sum(axis=1)
    return jnp.mean(jax.nn.softplus(scores) - batch["label"] * scores)


@jax.jit
def step(table: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
    loss, gradient = jax.value_and_grad(loss_of)(table, batch)
    return table - 10 * gradient, loss


# pad(items, 6) and last="drop" give every batch one shape, so the step compiles once.
with sql_loader.Loader(
    Path(__file__).with_name("baskets.sql"),
    framework="jax",
    batch=64,
    last="drop",
    tensors="padded, padded__mask, label",
    rank=jax.process_index(),
    world=jax.process_count(),
) as loader:
    table = jnp.zeros(51)
    for epoch in range(3):
        losses = []
        for batch in loader:
            table, loss = step(table, batch)
            losses.append(float(loss))
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}")
