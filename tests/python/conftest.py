import json
import os
import struct
import subprocess
from pathlib import Path

import pytest
import safetensors.numpy
from reading import Reader

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def program():
    return os.environ.get("LOADER", str(ROOT / "target/release/loader"))


@pytest.fixture(scope="session")
def shared():
    """The folder of public data beside the repository."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        assert os.environ.get("CI") != "true", f"{folder} is missing"
        pytest.skip(f"{folder} is missing")
    return folder


@pytest.fixture
def batches(program, tmp_path):
    """Runs the program, and gives its batches as the safetensors package reads them."""

    def run(*args):
        command = [program, *map(str, args), "--out", "-"]
        done = subprocess.run(command, capture_output=True, cwd=tmp_path)
        assert done.returncode == 0, done.stderr.decode()
        found, start = [], 0
        while start < len(done.stdout):
            body = start + 8 + struct.unpack_from("<Q", done.stdout, start)[0]
            header = json.loads(done.stdout[start + 8 : body])
            end = body + max(entry["data_offsets"][1] for entry in header.values())
            found.append(safetensors.numpy.load(done.stdout[start:end]))
            start = end
        return found

    return run


@pytest.fixture
def reader(program, tmp_path):
    return Reader(program, tmp_path)


@pytest.fixture(scope="session")
def pretrained():
    """Gives the path of a model's tokenizer.json, from the Hugging Face hub or its local cache."""
    from huggingface_hub import hf_hub_download

    def fetch(model, name="tokenizer.json"):
        for local in (True, False):
            try:
                return hf_hub_download(model, name, local_files_only=local)
            except OSError as error:
                failure = error
        assert os.environ.get("CI") != "true", failure
        pytest.skip(f"{model} cannot be downloaded: {failure}")

    return fetch
