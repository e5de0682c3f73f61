"""Lightning trains from `view.loader`, and its checkpoints hold the loader's state."""

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.lazy.caches import in_ram

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(treespec|GPU available|exists and is not empty|IterableDataset` has `__len__`)"
)


class Recorder(lightning.LightningModule):
    def __init__(self, loader):
        super().__init__()
        self.weight, self.loader, self.seen = torch.nn.Parameter(torch.ones(1)), loader, []

    def on_train_epoch_start(self):
        self.loader.set_epoch(self.current_epoch)

    def training_step(self, batch):
        self.seen.append(tuple(batch["id"].tolist()))
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize(("step", "when"), [(3, {}), (4, {"every_n_train_steps": 4})], ids=["end", "middle"])
def test_a_fit_that_is_resumed_sees_the_batches_of_an_unbroken_one(tmp_path, step, when):
    view = in_ram({"id": np.arange(12)})

    def fit(checkpoint=None):
        model = Recorder(view.loader(4, shuffle=True))
        saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=[saving], **quiet)
        trainer.fit(model, model.loader, ckpt_path=checkpoint)
        return model.seen

    whole = fit()
    assert len(set(whole)) == 9
    assert fit(tmp_path / f"step={step}.ckpt") == whole[step:]
