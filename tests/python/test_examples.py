"""The Rust examples, as `cargo test` builds them."""

import subprocess
from pathlib import Path

import pytest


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


def test_embedding_needs_none_of_the_program_s_crates():
    def crates(*flags):
        command = ["cargo", "tree", "--locked", "--edges=normal", "--prefix=none", *flags]
        tree = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
        return {line.split()[0] for line in tree.splitlines()}

    of_the_program = {"clap", "indicatif", "signal-hook"}
    assert of_the_program <= crates()
    assert not of_the_program & crates("--no-default-features", "--features=candle")
