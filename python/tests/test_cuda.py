"""Copies to a real GPU, which must give the CPU's values however far behind its kernels are."""

import pytest
import torch
from sql_loader.torch import DataLoader, Dataset

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

TYPES = [f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)] + ["Boolean"]
EVERY_KIND = f"""SELECT {", ".join(f"arrow_cast(value, '{it}') AS {it}" for it in TYPES)},
    value / 7.0 AS f, range(value % 5) AS padded, ragged(range(value % 3)) AS xs,
    ragged(range(value * 0)) AS empty, 'row ' || value AS text
FROM range(100) ORDER BY random()"""
# Batches of 8 MiB, whose copies take far longer than it takes to queue a kernel.
ROWS = 1 << 20
LARGE = f"SELECT value AS id FROM range({16 * ROWS})"


@pytest.mark.parametrize("float", [None, "f32", "f16", "bf16"])
def test_every_tensor_arrives_as_it_was(float):
    moved, kept = (DataLoader(EVERY_KIND, batch=7, float=float, device=it) for it in ("cuda", None))
    for on_gpu, on_cpu in zip(moved, kept, strict=True):
        assert on_gpu.pop("text") == on_cpu.pop("text")
        assert all(tensor.is_cuda for tensor in on_gpu.values())
        torch.testing.assert_close(on_gpu, on_cpu, rtol=0, atol=0, check_device=False)


def test_groups_and_nested_tensors_arrive():
    spec = "SELECT ragged(range(value)) AS a, ragged(range(value)) AS b, value AS y FROM range(3)"
    (batch,) = DataLoader(spec, device="cuda", nested=True, keyed={"sparse": ["a", "y"]})
    assert batch["b"].is_cuda and [row.tolist() for row in batch["b"].unbind()] == [[], [0], [0, 1]]
    assert batch["sparse"]["values"].is_cuda and batch["sparse"]["lengths"].is_cuda
    assert batch["sparse"]["values"].tolist() == [0, 0, 1, 0, 1, 2]
    (batch,) = Dataset(spec, device="cuda", tensordict=True)
    assert batch.device.type == "cuda" and batch[2]["b"].tolist() == [0, 1]


@pytest.mark.parametrize("is_behind", [False, True])
@pytest.mark.parametrize("stream", ["default_stream", "Stream"])
def test_a_kernel_sees_its_batch_neither_early_nor_overwritten(is_behind, stream):
    loader, sums = DataLoader(LARGE, batch=ROWS, device="cuda"), []
    with torch.cuda.stream(getattr(torch.cuda, stream)()):
        for _ in range(3):
            for batch in loader:
                torch.cuda._sleep(20_000_000 * is_behind)
                sums.append(batch["id"].sum())
        found = torch.stack(sums).tolist()
    assert found == 3 * torch.arange(16 * ROWS).view(16, ROWS).sum(1).tolist()


def test_the_next_batch_does_not_wait_for_queued_kernels():
    loader = DataLoader(LARGE, batch=ROWS, device="cuda")
    # Fresh memory, pinned or on the device, can itself wait for them.
    list(loader)
    batches = iter(loader)
    next(batches)
    torch.cuda._sleep(5_000_000_000)
    next(batches)
    assert not torch.cuda.current_stream().query()


def test_batches_on_the_gpu_do_not_count_against_the_limit():
    loader = DataLoader(LARGE, batch=ROWS, device="cuda", memory="128MiB")
    kept = [batch["id"] for _ in range(3) for batch in loader]
    assert torch.equal(torch.cat(kept).cpu(), torch.arange(16 * ROWS).repeat(3))
    assert loader.memory()["held"]["current_bytes"] == 0


def test_changing_one_tensor_leaves_the_others_to_autograd():
    spec = "SELECT value / 2.0 AS x, value AS y FROM range(4)"
    (batch,) = DataLoader(spec, device="cuda", float="f32")
    weight = torch.ones(4, device="cuda", requires_grad=True)
    loss = (weight * batch["x"]).sum()
    batch["y"].zero_()
    loss.backward()
    assert weight.grad.tolist() == [0, 0.5, 1, 1.5]


def test_making_a_loader_takes_no_gpu_and_workers_can_be_pinned(python):
    script = """
        import torch
        from sql_loader.torch import Dataset

        spec = "SELECT value AS id FROM range(5)"
        len(Dataset(spec, device="cuda"))
        assert not torch.cuda.is_initialized()
        options = {"batch_size": None, "num_workers": 1, "pin_memory": True}
        (batch,) = torch.utils.data.DataLoader(Dataset(spec), **options)
        print(batch["id"].is_pinned(), batch["id"].cuda().tolist())
    """
    assert python(script=script) == "True [0, 1, 2, 3, 4]\n"
