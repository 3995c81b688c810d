"""`global_batch` under real training, and skipped rows under evaluation."""

import copy
from itertools import islice
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator
from ranks import ON_CPU, ORDERED, RANK, ROWS, SETTINGS, SHUFFLED, WORLD, epochs, from_all
from sql_loader.torch import DataLoader

PRETRAIN = Path(__file__).parents[3] / "queries/pretrain.sql"
STEPS, MOVED_AT = 24, 10


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=200, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    return model, torch.optim.AdamW(model.parameters(), lr=0.02)


def train(model, optimizer, world, steps, state=None):
    """The loss of each step, as the mean over all its tokens, and the loader's state."""
    settings = {"global_batch": 8, "pack": 32, "steps_per_epoch": 7, "shares": "12: code=1, web=1"}
    loader = DataLoader(PRETRAIN, rank=RANK % world, world=world, **settings)
    if state:
        loader.load_state_dict(state)
    parallel = torch.nn.parallel.DistributedDataParallel(model) if world > 1 else model
    curve = []
    for batch in islice((batch for _ in range(9) for batch in loader), steps):
        tokens = (batch["labels"][:, 1:] != -100).sum().item()
        loss = parallel(**batch).loss * tokens / sum(from_all(tokens) if world > 1 else [tokens])
        # DDP averages the ranks' gradients.
        (loss * world).backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(sum(from_all(loss.item())) if world > 1 else loss.item())
    return curve, loader.state_dict()


@pytest.mark.skipif(WORLD == 1, reason="it compares one rank with two")
def test_the_loss_curve_is_the_same_on_one_rank_on_two_and_moved_from_two_to_one():
    one, _ = train(*language_model(), 1, STEPS)
    model, optimizer = language_model()
    start, state = train(model, optimizer, 2, MOVED_AT)
    moved, _ = train(*copy.deepcopy((model, optimizer)), 1, STEPS - MOVED_AT, state)
    two, _ = train(model, optimizer, 2, STEPS - MOVED_AT, state)
    assert one[-1] < one[0] - 1
    assert start + two == pytest.approx(one, abs=1e-4)
    assert start + moved == pytest.approx(one, abs=1e-4)


def test_metrics_leave_skipped_rows_out():
    accelerator, skipped = Accelerator(cpu=ON_CPU), [0, 5, 6, 8, 9, 10, 11, 42]
    loader = accelerator.prepare(DataLoader(ORDERED, skip_rows=skipped, last="pad", **SETTINGS))
    ids = [id for batch in loader for id in accelerator.gather_for_metrics(batch["id"]).tolist()]
    assert ids == [id for id in range(ROWS) if id not in skipped]


def test_a_data_loader_seeks_and_traces():
    loader, whole = DataLoader(SHUFFLED, **SETTINGS), epochs(2)
    loader.set_epoch(1)
    loader.seek(3)
    assert loader.trace(4)["row"].to_pylist() == whole[1][4]
    assert [batch["id"].tolist() for batch in loader] == whole[1][3:]
