"""A Transformers Trainer run on a tiny GPT-2, with accumulation, checkpointed activations, evaluation and saving."""

import torch
from training import DEVICE, RANK, report
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
torch.use_deterministic_algorithms(True, warn_only=True)
config = GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2, attn_implementation="eager")
model = GPT2LMHeadModel(config)
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (70, 16))]
arguments = TrainingArguments(
    f"saved-{RANK}",
    use_cpu=DEVICE == "cpu",
    num_train_epochs=2,
    gradient_accumulation_steps=2,
    gradient_checkpointing=True,
    eval_strategy="epoch",
    save_strategy="epoch",
    logging_steps=2,
    dataloader_num_workers=1,
    disable_tqdm=True,
    report_to="none",
)
trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
loss = trainer.train().training_loss
report("Trainer", model.parameters(), loss)
