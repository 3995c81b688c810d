import json
import re
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
import trl
from ranks import (
    BUDGET,
    BUDGETED,
    EARLY,
    INTERLEAVED,
    ON_CPU,
    ORDERED,
    PROGRESSIVE,
    RANK,
    ROWS,
    SETTINGS,
    SHUFFLED,
    STREAM,
    WORLD,
    all_ids,
    assert_same_weights,
    epochs,
    first_steps,
    from_all,
    joined,
)
from sql_loader import DataError, Loader, LoaderWarning, SettingError, StateError
from sql_loader.huggingface import Trainer, TrainerMixin
from sql_loader.torch import DataLoader, Dataset

pytestmark = pytest.mark.filterwarnings("error::sql_loader.LoaderWarning")
STEPS = {1: 11, 2: 6}[WORLD]
# A row's first token is its id.
TOKENS = "array_prepend(value, range(50, 52 + value % 4))"
TEXT = f"SELECT value AS id, {TOKENS} AS input_ids, {TOKENS} AS labels FROM range({ROWS})"


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.line = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(2, 1))
        self.seen = []

    def forward(self, id, x, labels):
        if self.training:
            self.seen.append(id.tolist())
        return {"loss": (self.line(x)[:, 0] - labels).square().mean(), "id": id}


class SFT(TrainerMixin, trl.SFTTrainer):
    pass


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=0.3,
        initializer_range=0.5,
    )
    model = transformers.LlamaForCausalLM(config)
    model.seen = []

    def note(embedding, inputs):
        if embedding.training:
            model.seen.append(inputs[0][:, 0].tolist())

    model.get_input_embeddings().register_forward_pre_hook(note)
    return model


def arguments(kind=transformers.TrainingArguments, **options):
    usual = {"output_dir": "out", "num_train_epochs": 3, "save_strategy": "no", "bf16": False}
    quiet = {"disable_tqdm": True, "report_to": [], "dataloader_pin_memory": False}
    return kind(use_cpu=ON_CPU, learning_rate=0.01, **usual | quiet | options)


def line_trainer(spec=SHUFFLED, settings=SETTINGS, callbacks=None, **options):
    loader = DataLoader(spec, **settings)
    return Trainer(Line(), arguments(**options), train_dataset=loader, callbacks=callbacks)


def llama_trainer(**options):
    loader = DataLoader(f"{TEXT} ORDER BY random()", batch=4)
    return Trainer(llama(), arguments(**options), train_dataset=loader)


def sft_trainer(eval_dataset=None, **options):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}, "<end>"))
    return SFT(
        llama(),
        arguments(trl.SFTConfig, gradient_checkpointing=False, **options),
        train_dataset=DataLoader(f"{TEXT} ORDER BY random()", batch=4),
        eval_dataset=eval_dataset,
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, eos_token="<end>"
        ),
    )


def trained(trainer, checkpoint=None):
    trainer.train(checkpoint and f"out/checkpoint-{checkpoint}")
    trainer.accelerator.wait_for_everyone()
    return trainer.model


@pytest.mark.parametrize("make", [line_trainer, llama_trainer, sft_trainer])
@pytest.mark.parametrize("per_update", [1, 4])
def test_every_row_comes_once_and_a_run_resumes(make, per_update):
    updates = -(-STEPS // per_update)
    options = {"gradient_accumulation_steps": per_update}
    trainer = make(save_strategy="steps", save_steps=1, **options)
    whole = trained(trainer)
    spec = SHUFFLED if make is line_trainer else f"{TEXT} ORDER BY random()"
    assert whole.seen == joined(epochs(3, spec)) and trainer.state.global_step == 3 * updates
    assert all_ids(whole.seen[STEPS : 2 * STEPS]) == list(range(ROWS))
    assert whole.seen[:STEPS] != whole.seen[STEPS : 2 * STEPS]
    for epoch, update in [(0, 1), (2, 0), (2, 1)]:
        resumed = trained(make(**options), epoch * updates + update)
        assert resumed.seen == whole.seen[epoch * STEPS + update * per_update :]
        assert_same_weights(resumed, whole)


def test_a_checkpoint_holds_a_state_that_any_loader_opens():
    whole = trained(line_trainer(save_strategy="steps", save_steps=STEPS + 2))
    path = Path(f"out/checkpoint-{STEPS + 2}/sql_loader.json")
    loader = Loader(SHUFFLED, **SETTINGS)
    loader.load_state_dict(json.loads(path.read_text()))
    assert [batch["id"].tolist() for batch in loader] == epochs(2)[1][2:]

    with pytest.raises(StateError, match="(?s)the spec has changed.*ignore_data_skip"):
        trained(line_trainer(ORDERED), STEPS + 2)
    again = trained(line_trainer(ignore_data_skip=True), STEPS + 2)
    assert again.seen[:STEPS] == epochs(2)[1]

    # As in a checkpoint of transformers' own Trainer.
    if RANK == 0:
        path.unlink()
    from_all(None)
    resumed = trained(line_trainer(), STEPS + 2)
    assert resumed.seen == whole.seen[STEPS + 2 :]
    assert_same_weights(resumed, whole)


@pytest.mark.parametrize("batch", [2, 7])
def test_a_run_resumes_with_another_batch_size(batch):
    options = {"num_train_epochs": 2, "gradient_accumulation_steps": 2}
    before = trained(line_trainer(save_strategy="steps", save_steps=2, **options)).seen[:4]
    trainer = line_trainer(settings=SETTINGS | {"batch": batch}, **options)
    assert all_ids(before + trained(trainer, 2).seen) == sorted([*range(ROWS)] * 2)
    assert trainer.state.global_step == trainer.state.max_steps


@pytest.mark.parametrize(
    ("spec", "settings"),
    [
        (BUDGETED, BUDGET),
        (SHUFFLED, STREAM),
        (SHUFFLED, {"global_batch": 8, "sample_by": "labels", "skip_rows": [3], "float": "f32"}),
        (INTERLEAVED, {"steps_per_epoch": 5, "shares": "7: a=1, b=3", **SETTINGS}),
    ],
    ids=["max_tokens", "streaming", "sample_by", "interleave"],
)
def test_other_ways_of_batching(spec, settings):
    expected = epochs(4, spec, settings)
    step = len(expected[0]) + len(expected[1]) + 2
    whole = trained(
        line_trainer(spec, settings, num_train_epochs=4, save_strategy="steps", save_steps=step)
    )
    resumed = trained(line_trainer(spec, settings, num_train_epochs=4), step)
    assert whole.seen == joined(expected) and resumed.seen == whole.seen[step:]
    assert_same_weights(resumed, whole)


def test_a_run_may_end_within_an_epoch():
    expected = joined(epochs(3))
    assert trained(line_trainer(max_steps=STEPS + 2)).seen == expected[: STEPS + 2]
    assert trained(line_trainer(num_train_epochs=1.5)).seen == expected[: STEPS + -(-STEPS // 2)]


def test_a_callback_may_cut_epochs_short():
    class Three(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_epoch_stop = state.global_step % 3 == 0

    whole = trained(line_trainer(callbacks=[Three()], save_strategy="epoch"))
    assert whole.seen == joined(epoch[:3] for epoch in epochs(3))
    assert trained(line_trainer(callbacks=[Three()]), 3).seen == whole.seen[3:]


def test_the_training_loader_may_be_evaluated_meanwhile():
    def make(**options):
        loader = DataLoader(SHUFFLED, **SETTINGS)
        options |= {"eval_strategy": "steps", "eval_steps": 4, "eval_on_start": True}
        return Trainer(Line(), arguments(**options), None, loader, loader)

    whole = trained(make(save_strategy="steps", save_steps=8))
    assert whole.seen == joined(epochs(3)) and trained(make(), 8).seen == whole.seen[8:]


@pytest.mark.parametrize(
    "settings", [{"batch": 4}, {"batch": 4, "last": "pad"}, {"batch": 1, "last": "pad"}]
)
def test_evaluation_counts_each_row_once(settings):
    loader, model = DataLoader(ORDERED, float="f32", **settings), Line().eval()

    def metrics(evaluated):
        return {"is_each_once": evaluated.predictions.tolist() == list(range(ROWS))}

    trainer = Trainer(model, arguments(), eval_dataset={"a": loader}, compute_metrics=metrics)
    (rows,) = Loader(ORDERED, framework="torch", world=1, float="f32", tensors="id, x, labels")
    for _ in range(2):
        found = trainer.evaluate()
        assert found["eval_a_is_each_once"]
        assert found["eval_a_loss"] == pytest.approx(model(**rows)["loss"].item(), rel=1e-5)
    assert trainer.predict(loader).predictions.tolist() == list(range(ROWS))


@pytest.mark.parametrize("make", [llama_trainer, sft_trainer])
@pytest.mark.parametrize("last", ["keep", "pad"])
def test_a_language_model_s_loss_counts_each_row_once(make, last):
    trainer = make()
    # With rows of one length, the mean over tokens is the mean over rows.
    spec = f"{TEXT} WHERE value % 4 = 0"
    (rows,) = Loader(spec, framework="torch", world=1, tensors="input_ids, labels")
    loss = trainer.evaluate(DataLoader(spec, batch=4, last=last))["eval_loss"]
    assert loss == pytest.approx(trainer.model(**rows).loss.item(), rel=1e-5)


def test_padding_is_neither_attended_to_nor_trained_on():
    tokens = f"pad({TOKENS}, side => 'left')"
    spec = f"SELECT {tokens} AS input_ids, {tokens} AS label FROM range(4)"
    trainer = Trainer(llama(), arguments(), train_dataset=DataLoader(spec, world=1))
    (batch,) = trainer.get_train_dataloader()
    assert set(batch) == {"input_ids", "attention_mask", "labels"}
    assert batch["attention_mask"][1].tolist() == [0, 0, 1, 1, 1, 1]
    assert batch["labels"][1].tolist() == [-100, -100, 1, 50, 51, 52]


def test_batches_go_to_the_trainer_s_device(monkeypatch):
    trainer = line_trainer()
    monkeypatch.setattr(type(trainer.accelerator), "device", torch.device("meta"))
    assert next(iter(trainer.get_train_dataloader()))["x"].is_meta


def test_mistakes_say_why():
    with pytest.warns(LoaderWarning, match="the loader's batch, 4, wins"):
        line_trainer(per_device_train_batch_size=16)
    line_trainer(settings={"allow": "trainer_arguments"}, per_device_train_batch_size=16)
    with pytest.raises(DataError, match="trainer_arguments"):
        line_trainer(settings={"strict": True}, dataloader_drop_last=True)
    with pytest.warns(LoaderWarning, match="packing has no effect"):
        sft_trainer(packing=True)
    for spec, settings, words in [
        (SHUFFLED, {"label": "labels"}, "as a dict"),
        ("SELECT value AS other FROM range(9)", {}, "none of the batch's tensors: other"),
        ("SELECT [value] AS x FROM range(99)", {"pack": 4}, "packed"),
    ]:
        with pytest.raises(SettingError, match=words):
            line_trainer(spec, settings).train()
    with pytest.raises(DataError, match="no batches"):
        line_trainer(f"{ORDERED} WHERE value < 0").train()
    with pytest.raises(SettingError, match=r"sql_loader\.torch\.DataLoader"):
        Trainer(Line(), arguments(), None, Dataset(SHUFFLED)).train()
    stock = transformers.Trainer(Line(), arguments(), None, DataLoader(SHUFFLED, **SETTINGS))
    with pytest.raises(SettingError, match=r"sql_loader\.huggingface\.Trainer"):
        stock.train()


def stock_trainer(make, **options):
    class Stock(transformers.Trainer):
        def get_train_dataloader(self):
            return make()

    return Stock(Line(), arguments(**options))


@pytest.mark.parametrize("is_dataset", [False, True])
def test_transformers_own_trainer_may_be_handed_a_data_loader(is_dataset):
    def make():
        settings = SETTINGS | {"tensors": "id, x, labels"}
        if is_dataset:
            return torch.utils.data.DataLoader(Dataset(SHUFFLED, **settings), batch_size=None)
        return DataLoader(SHUFFLED, **settings)

    whole = trained(stock_trainer(make, save_strategy="steps", save_steps=1))
    assert whole.seen == joined(epochs(3))
    for step in (2 * STEPS, STEPS + 2):
        assert trained(stock_trainer(make), step).seen == whole.seen[step:]


def test_a_dataset_gives_the_right_rows_or_names_the_new_trainer():
    def make(**options):
        options = {"per_device_train_batch_size": 1} | options
        dataset = Dataset(SHUFFLED, **SETTINGS)
        return transformers.Trainer(Line(), arguments(**options), lambda x: x[0], dataset)

    if WORLD > 1:
        with pytest.raises(SettingError, match=r"sql_loader\.huggingface\.Trainer"):
            make().train()
        return
    whole = trained(make(save_strategy="steps", save_steps=1))
    assert whole.seen == joined(epochs(3))
    for step in (2 * STEPS, STEPS + 2):
        assert trained(make(), step).seen == whole.seen[step:]
    with pytest.warns(LoaderWarning, match=r"(?s)8 batches.*sql_loader\.huggingface\.Trainer"):
        make(per_device_train_batch_size=8).train()


@pytest.mark.parametrize("make", [llama_trainer, sft_trainer])
def test_packed_rows_are_kept_apart(make):
    chat = (Path(__file__).parents[3] / "queries/chat.sql").read_text()
    tensors = re.search("loader.tensors = '(.*?)'", chat, re.S)[1]
    spec = f"""SELECT {TOKENS} AS chat__ids, pad({TOKENS}, value => -100) AS chat__labels
               FROM range(9)"""
    # Every rank's one batch has all the rows, and a copy of one sequence.
    packed = DataLoader(spec, pack=16, batch=4, last="pad", tensors=tensors, world=1)
    trainer = make()
    loss = trainer.evaluate(packed)["eval_loss"]
    names = "chat__ids AS input_ids, chat__labels AS labels"
    (rows,) = Loader(spec, framework="torch", tensors=names, world=1)
    assert loss == pytest.approx(trainer.model.eval()(**rows).loss.item(), rel=1e-5)
    assert packed.stats()["added_rows"] > 0


def test_the_progressive_shuffle_starts_before_its_build_ends():
    trainer = line_trainer(EARLY, PROGRESSIVE, max_steps=3)
    trainer.train()
    assert trainer.model.seen == first_steps(3)
