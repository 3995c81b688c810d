"""Fine-tunes SmolLM2 on conversations. Usage: fine_tune.py 'chats/*.jsonl' [STEPS]"""

import sys
from pathlib import Path

from sql_loader.huggingface import Trainer
from sql_loader.torch import DataLoader
from transformers import AutoModelForCausalLM, TrainingArguments

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPEC = Path(__file__).parents[2] / "queries/chat.sql"

data = Path(sys.argv[1]).absolute()
loader = DataLoader(SPEC, params={"data": data, "tokenizer": MODEL}, batch=1, last="drop")
arguments = TrainingArguments(
    "fine-tuned",
    max_steps=int(sys.argv[2]) if sys.argv[2:] else -1,
    learning_rate=5e-5,
    logging_steps=1,
)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
trainer = Trainer(model, arguments, train_dataset=loader)
trainer.train()
trainer.save_model()
