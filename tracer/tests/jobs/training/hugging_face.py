"""Hugging Face's Trainer on a small Llama with random weights."""

import torch
import workload
from stopwatch import Stopwatch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

parser = workload.parser(__doc__)
parser.add_argument("--nan-filter", type=int, default=1, help="logging_nan_inf_filter, on as by default")
parser.add_argument("--host-ms", type=float, default=0, help="host work at the start of each step")
# A layer has so many kernels that two would leave the host little room in the launch queue.
parser.set_defaults(layers=1)
options = parser.parse_args()


class TimedTrainer(Trainer):
    def evaluate(self, *arguments, **keywords):
        with stopwatch.span("eval"):
            return super().evaluate(*arguments, **keywords)

    def _save_checkpoint(self, *arguments, **keywords):
        with stopwatch.span("checkpoint"):
            return super()._save_checkpoint(*arguments, **keywords)


class StepTimer(TrainerCallback):
    def on_train_begin(self, *arguments, **keywords):
        stopwatch.restart()

    def on_step_begin(self, *arguments, **keywords):
        workload.compute(options.host_ms)

    def on_step_end(self, *arguments, **keywords):
        stopwatch.end_step()


def collate(rows):
    tokens = torch.stack(rows)
    return {"input_ids": tokens, "labels": tokens}


def every(steps):
    return "steps" if steps else "no"


config = LlamaConfig(
    vocab_size=workload.VOCABULARY,
    hidden_size=options.width,
    intermediate_size=3 * options.width,
    num_hidden_layers=options.layers,
    num_attention_heads=options.width // workload.HEAD_WIDTH,
)
with torch.device("cuda"):
    model = LlamaForCausalLM(config)
arguments = TrainingArguments(
    output_dir="checkpoints",
    max_steps=options.steps,
    per_device_train_batch_size=options.batch,
    per_device_eval_batch_size=options.batch,
    bf16=True,
    dataloader_num_workers=options.workers,
    accelerator_config={"non_blocking": True},
    # Without a cache, the model reads its positions back from the GPU in each pass to look for packed rows.
    use_cache=True,
    logging_nan_inf_filter=bool(options.nan_filter),
    logging_strategy=every(options.log_every),
    logging_steps=options.log_every or 1,
    eval_strategy=every(options.evaluate_every),
    eval_steps=options.evaluate_every or None,
    save_strategy=every(options.save_every),
    save_steps=options.save_every or 1,
    remove_unused_columns=False,
    report_to=[],
    disable_tqdm=True,
)
trainer = TimedTrainer(
    model=model,
    args=arguments,
    data_collator=collate,
    train_dataset=workload.training_tokens(options),
    eval_dataset=workload.Tokens(options, options.evaluation_batches, is_slow=False),
    callbacks=[StepTimer()],
)
stopwatch = Stopwatch()
trainer.train()
assert trainer.state.global_step == len(stopwatch.step_ends)
stopwatch.finish()
