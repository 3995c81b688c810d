"""Lightning runs this script again for its second rank. Both make their loaders before `fit`."""

import sys
from functools import partial

import lightning
import sql_loader.torch
import torch

SPEC = "SELECT value AS id FROM range(100) ORDER BY random()"


class Counter(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.ids = torch.nn.Parameter(torch.ones(1)), []

    def training_step(self, batch):
        self.ids += self.all_gather(batch["id"]).flatten().tolist()
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


# The ranks meet in a file, since the default store would listen on every interface.
torch.distributed.init_process_group = partial(
    torch.distributed.init_process_group, init_method=f"file://{sys.argv[1]}/meeting"
)
dataset = sql_loader.torch.Dataset(SPEC, batch=10)
loaders = {
    "DataLoader": sql_loader.torch.DataLoader(SPEC, batch=10),
    "Dataset": torch.utils.data.DataLoader(dataset, batch_size=None),
}
before = {name: len(loader) for name, loader in loaders.items()}
for name, loader in loaders.items():
    model = Counter()
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True
    )
    trainer.fit(model, loader)
    assert len(model.ids) == len(set(model.ids))
    sys.stdout.write(f"{name}:{before[name]}:{trainer.global_step}:{len(model.ids)}\n")
