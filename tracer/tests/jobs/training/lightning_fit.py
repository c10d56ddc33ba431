"""Lightning's Trainer on a small GPT."""

import lightning
import torch
import workload
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from stopwatch import Stopwatch

options = workload.parser(__doc__).parse_args()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.gpt = workload.Gpt(options)

    def training_step(self, tokens):
        loss = self.gpt(tokens)
        if options.log_every:
            self.log("loss", loss)
        return loss

    def validation_step(self, tokens):
        self.log("validation_loss", self.gpt(tokens))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


class Timer(lightning.Callback):
    def on_train_start(self, *_):
        stopwatch.restart()

    def on_train_batch_end(self, *_):
        stopwatch.end_step()

    def on_validation_start(self, *_):
        self.start = stopwatch.mark()

    def on_validation_end(self, *_):
        stopwatch.add("eval", self.start)


class TimedCheckpoint(ModelCheckpoint):
    def _save_checkpoint(self, *arguments):
        with stopwatch.span("checkpoint"):
            super()._save_checkpoint(*arguments)


saver = TimedCheckpoint("checkpoints", every_n_train_steps=options.save_every, save_top_k=-1)
trainer = lightning.Trainer(
    accelerator="gpu",
    devices=1,
    max_steps=options.steps,
    val_check_interval=options.evaluate_every or None,
    limit_val_batches=None if options.evaluate_every else 0,
    num_sanity_val_steps=0,
    callbacks=[Timer(), saver] if options.save_every else [Timer()],
    enable_checkpointing=bool(options.save_every),
    logger=CSVLogger("logs") if options.log_every else False,
    log_every_n_steps=options.log_every or 1,
    enable_progress_bar=False,
    enable_model_summary=False,
)
stopwatch = Stopwatch()
trainer.fit(Module(), workload.training_loader(options), workload.evaluation_loader(options))
assert trainer.global_step == len(stopwatch.step_ends)
stopwatch.finish()
