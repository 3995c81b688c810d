"""The Rust examples, as `cargo test` builds them."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import safetensors.numpy

ROOT = Path(__file__).parents[2]


@pytest.fixture
def example(program):
    def run(name, *arguments):
        command = [Path(program).parent / "examples" / name, *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


def test_the_async_example_uses_its_own_table_and_function(example):
    # Sensors 0 to 7 read 0, 5, … 35 °C. Anything that the library printed would show here.
    lines = [f"epoch {epoch}: 800 readings, 17.5 °C on average" for epoch in range(2)]
    assert example("stream").splitlines() == lines


def test_the_first_example_learns(example):
    right, rows = re.findall(r"(\d+) of (\d+) right", example("train"))[-1]
    orders = (ROOT / "queries/data/orders.jsonl").read_text().splitlines()
    returned = sum(json.loads(order)["returned"] for order in orders)
    assert int(rows) == len(orders) and int(right) > max(returned, len(orders) - returned)


def test_candle_learns_and_resumes_to_the_same_weights(example, shared, tmp_path):
    def train(run, *steps):
        output = example("candle", shared / "data/banking77", tmp_path / run, *steps)
        weights = safetensors.numpy.load_file(tmp_path / run / "checkpoint.safetensors")["table"]
        return output.splitlines(), weights.tobytes()

    lines, weights = train("whole")
    print(*lines, sep="\n")
    assert float(re.fullmatch(r"epoch 3: test accuracy (.*)%", lines[-1])[1]) >= 75
    # An epoch has 157 steps. The first crash loses the 30 since its last checkpoint, the second 3.
    assert train("broken", "130")[1] != weights
    assert train("broken", "60")[0] == ["resuming at epoch 0, step 100", lines[0]]
    assert train("broken") == (["resuming at epoch 1, step 0", *lines[1:]], weights)


def test_embedding_needs_none_of_the_program_s_crates():
    def crates(*flags):
        command = [
            "cargo",
            "tree",
            "--locked",
            "--edges=normal",
            "--prefix=none",
            "--package=sql-loader",
            *flags,
        ]
        tree = subprocess.check_output(command, cwd=ROOT, text=True)
        return {line.split()[0] for line in tree.splitlines()}

    of_the_program = {"clap", "indicatif", "signal-hook"}
    assert of_the_program <= crates()
    assert not of_the_program & crates("--no-default-features", "--features=candle")
