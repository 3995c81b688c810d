"""Trains a bag of embeddings with Paddle."""

from pathlib import Path

import paddle
import sql_loader

table = paddle.nn.Embedding(51, 1, padding_idx=0)
optimizer = paddle.optimizer.Adam(0.1, parameters=table.parameters())

spec = Path(__file__).with_name("baskets.sql")
with sql_loader.Loader(spec, framework="paddle", batch=64) as loader:
    for epoch in range(3):
        losses = []
        for batch in loader:
            scores = table(batch["padded"]).sum(axis=[1, 2])
            loss = paddle.nn.functional.binary_cross_entropy_with_logits(scores, batch["label"])
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            losses.append(float(loss))
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}")
