"""JAX, Keras, TensorFlow and Paddle, each in a process of its own: `scripts/test --frameworks`."""

from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("example", "backend"),
    [("jax", ""), ("paddle", ""), ("keras", "tensorflow"), ("keras", "jax")],
)
def test_the_example_learns(python, example, backend):
    output = python(EXAMPLES / f"train_{example}.py", KERAS_BACKEND=backend)
    print(output)
    losses = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("epoch")]
    assert len(losses) == 3 and losses[-1] < 0.6 * losses[0]


@pytest.mark.parametrize("framework", ["numpy", "jax", "tensorflow", "paddle"])
def test_values_arrive_with_no_copy_and_memory_goes_back(python, framework):
    script = f"""
        import gc, numpy, sql_loader
        framework = {framework!r}
        def first(columns, **settings):
            global loader
            spec = f"SELECT {{columns}} FROM range(3)"
            loader = sql_loader.Loader(spec, framework=framework, **settings)
            return next(iter(loader))
        def held():
            return loader.memory()["held"]["current_bytes"]

        kinds = [f"{{sign}}{{bits}}" for sign in ("Int", "UInt") for bits in (8, 16, 32, 64)]
        for kind in [*kinds, "Float16", "Float32", "Float64"]:
            x = first(f"arrow_cast(value * 60, '{{kind}}') AS x")["x"]
            assert type(x).__module__.startswith(framework), type(x)
            assert numpy.asarray(x).tolist() == [0, 60, 120], kind
        columns = "value > 0 AS b, range(0) AS empty, 'a' AS text, value / 2.0 AS f"
        batch = first(columns, float="bf16")
        assert numpy.asarray(batch["b"]).tolist() == [False, True, True]
        assert tuple(batch["empty"].shape) == (3, 0) and batch["text"] == ["a"] * 3
        assert "bfloat16" in str(batch["f"].dtype) and [float(f) for f in batch["f"]] == [0, 0.5, 1]

        gc.disable()
        x = first("CAST(value AS FLOAT) AS x")["x"]
        assert held() > 0, "the tensor is a copy"
        del x
        if framework == "jax":
            import jax
            jax.device_put(numpy.zeros(1))  # JAX lets go of host memory in its next transfer
        assert held() == 0, "the memory stays"
    """
    python(script=script)


@pytest.mark.parametrize(
    ("framework", "value"), [("jax", "4294967297"), ("paddle", "18446744073709551615")]
)
def test_an_integer_that_would_wrap_is_an_error(python, framework, value):
    script = f"""
        import sql_loader
        try:
            list(sql_loader.Loader("SELECT {value} AS id", framework={framework!r}))
        except sql_loader.DataError as error:
            print(error)
    """
    assert f'"id" holds {value}, which does not fit' in python(script=script)


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_keras_sees_each_row_once_as_lengths_change_and_after_a_resume(python, backend):
    script = """
        import keras, sql_loader.keras
        # The first batches all have lists of one item.
        spec = "SELECT range(1 + value / 30) AS xs, CAST(value AS FLOAT) AS id FROM range(50)"
        loader = sql_loader.Loader(spec, batch=10)
        inputs = {"xs": keras.Input([None], dtype="int64"), "id": keras.Input([])}
        sums = keras.ops.cast(keras.ops.sum(inputs["xs"], 1), "float32")
        model = keras.Model(inputs, inputs["id"] + sums)
        expected = [id + id // 30 for id in range(50)]
        batches = sql_loader.keras.dataset(loader, features=["xs", "id"])
        assert model.predict(batches, verbose=0).tolist() == expected

        next(iter(loader))
        loader.load_state_dict(loader.state_dict())
        batches = sql_loader.keras.dataset(loader, features=["xs", "id"])
        assert model.predict(batches, verbose=0).tolist() == expected[10:]
    """
    python(script=script, KERAS_BACKEND=backend)


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_the_example_in_the_docs_runs(python, backend):
    text = (EXAMPLES.parents[1] / "docs/frameworks.md").read_text()
    example = text.partition("```python\n")[2].partition("```")[0]
    assert "Epoch 2/2" in python(script=example, KERAS_BACKEND=backend)
