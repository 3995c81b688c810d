"""Trains an `Embedding` on ragged input with Keras's `fit`, on the backend in `KERAS_BACKEND`."""

from pathlib import Path

import keras
import sql_loader.keras

is_ragged = keras.backend.backend() == "tensorflow"
items = keras.Input([None], dtype="int64", ragged=is_ragged)
embedded = keras.layers.Embedding(51, 8, mask_zero=not is_ragged)(items)
score = keras.layers.Dense(1)(keras.layers.GlobalAveragePooling1D()(embedded))
model = keras.Model(items, score)
model.compile(keras.optimizers.Adam(0.05), keras.losses.BinaryCrossentropy(from_logits=True))

with sql_loader.Loader(Path(__file__).with_name("baskets.sql"), batch=64) as loader:
    batches = sql_loader.keras.dataset(loader, features="items", label="label")
    history = model.fit(batches, epochs=3, shuffle=False, verbose=0)
    assert loader.epoch == 3
for epoch, loss in enumerate(history.history["loss"]):
    print(f"epoch {epoch}: loss {loss:.3f}")
