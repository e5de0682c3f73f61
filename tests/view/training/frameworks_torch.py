"""Training runs in each framework, as one of two ranks. `test_frameworks_torch.py` judges what they record.

A run is unbroken, and saves after every step, or else resumes from one of those steps with new objects.
"""

import json
import logging
from functools import partial
from operator import itemgetter

import lightning
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.data_loader import DataLoaderShard
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import Trainer, TrainingArguments

import spillcache

EPOCHS, STEPS, SIZE = 3, 3, 4  # an epoch has STEPS, and a rank's batch has SIZE samples


class Model(torch.nn.Module):
    """Its weight depends on every step, and on their order."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def forward(self, id, input_ids=None, attention_mask=None):
        if input_ids is not None:
            assert attention_mask.sum(1).tolist() == (id % 3 + 1).tolist()
            assert (input_ids == torch.where(attention_mask, id[:, None], -1)).all()
        self.seen.append(id.tolist())
        return {"loss": ((self.weight - id) ** 2).mean()}

    @property
    def record(self):
        return {"seen": self.seen, "weight": self.weight.item()}


PADDING = {"pad": {"input_ids": -1}, "masks": {"attention_mask": "input_ids"}}


def own_share(view):
    return view.loader(SIZE, shuffle=True, rank="auto", **PADDING)


def ddp(view, folder, stop, *, workers=0, set_epoch=True):
    model, loader, saved = Model(), own_share(view), {"epoch": 0}
    if stop:
        saved = torch.load(folder / str(stop))
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), lr=0.1)
    batches = DataLoader(loader, None, num_workers=workers, persistent_workers=True) if workers else loader
    for epoch in range(saved["epoch"], EPOCHS):
        if set_epoch:
            loader.set_epoch(epoch)
        for taken, batch in enumerate(batches, 1):
            wrapped(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            if not stop and not distributed.get_rank():
                state = loader.state_dict(taken if workers else None)
                saving = {"model": model.state_dict(), "loader": state, "epoch": epoch}
                torch.save(saving, folder / str(len(model.seen)))
    return model


class Module(lightning.LightningModule):
    def __init__(self, scheduled):
        super().__init__()
        self.model, self.scheduled = Model(), scheduled

    def training_step(self, batch):
        return self.model(**batch.get("ours", batch))["loss"]

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        if self.scheduled:  # which has Lightning begin a pass before it reads the checkpoint
            assert self.trainer.estimated_stepping_batches == EPOCHS * STEPS
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(view, folder, stop, *, saving, limit=None, scheduled=False, wrap=None, **options):
    module = Module(scheduled)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        **limit or {"max_epochs": EPOCHS},
        callbacks=[] if stop else [ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)],
        enable_checkpointing=not stop,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    validating = view.loader(SIZE, rank="auto") if options else None
    batches = wrap(own_share(view), None) if wrap else own_share(view)
    trainer.fit(module, batches, validating, ckpt_path=stop and folder / f"step={stop}.ckpt")
    return module.model


def accelerated(view, folder, stop, *, prepare=False, **options):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
    model = Model()
    size = 2 * SIZE if options.get("split_batches") else SIZE
    loader = view.loader(size, keys=["id"], shuffle=True, world_size=1) if prepare else own_share(view)
    whole = {"batch_size": 1, "collate_fn": itemgetter(0)} if options else {"batch_size": None}
    wrapped, optimizer, batches = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), lr=0.1), DataLoader(loader, **whole) if prepare else loader
    )
    accelerator.register_for_checkpointing(loader)
    if stop:
        accelerator.load_state(folder / str(stop))
    for epoch in range(loader.state_dict()["epoch"], EPOCHS):
        if not prepare:
            loader.set_epoch(epoch)
        for batch in batches:
            accelerator.backward(wrapped(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            if not stop:
                accelerator.save_state(folder / str(len(model.seen)))
    return model


def train(view, folder, stop, *, given, wrap=DataLoaderShard):
    class FromLoader(Trainer):
        def get_train_dataloader(self):
            return wrap(own_share(view), batch_size=None) if wrap else own_share(view)

    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=SIZE,
        learning_rate=0.1,
        save_steps=1,
        save_strategy="no" if stop else "steps",
        disable_tqdm=True,
    )
    data = {
        "loader": {},
        "samples": {"train_dataset": view.samples, "data_collator": view.collator(**PADDING)},
        "loader as data set": {"train_dataset": own_share(view)},
    }
    model = Model()
    trainer = (FromLoader if given == "loader" else Trainer)(model, arguments, **data[given])
    trainer.train(resume_from_checkpoint=stop and str(folder / f"checkpoint-{stop}"))
    return model


EVERY_STEP, EPOCH_ENDS = range(1, 2 * STEPS + 1), [STEPS, 2 * STEPS]
BY_STEP, ON_VALIDATION = {"every_n_train_steps": 1}, {"save_on_train_epoch_end": False}
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
RUNS = {  # each with its samples, and the steps to resume from
    "DDP": (ddp, 21, EVERY_STEP),
    "DDP without set_epoch": (partial(ddp, set_epoch=False), 21, EVERY_STEP),
    "DDP with workers": (partial(ddp, workers=2), 21, [2, STEPS, STEPS + 1]),
    "Lightning": (partial(fit, saving=BY_STEP), 21, EVERY_STEP),
    "Lightning with max_steps": (partial(fit, saving=BY_STEP, limit={"max_steps": 9}), 21, EVERY_STEP),
    "Lightning at epochs' ends": (partial(fit, saving={}), 21, EPOCH_ENDS),
    "Lightning after validation": (partial(fit, saving=ON_VALIDATION, val_check_interval=1), 21, EVERY_STEP),
    "Lightning with a schedule": (partial(fit, saving=BY_STEP, scheduled=True), 21, [STEPS, STEPS + 1]),
    "Lightning with a DataLoader": (
        partial(fit, saving={}, wrap=partial(DataLoader, **WORKERS)),
        21,
        [STEPS],
    ),
    "Lightning with persistent workers and a schedule": (
        partial(
            fit, saving=BY_STEP, scheduled=True, wrap=partial(DataLoader, persistent_workers=True, **WORKERS)
        ),
        21,
        [STEPS, STEPS + 1],
    ),
    "Lightning with a StatefulDataLoader": (
        partial(fit, saving=BY_STEP, wrap=partial(StatefulDataLoader, **WORKERS)),
        21,
        [STEPS, STEPS + 1],
    ),
    "Lightning with a schedule and two loaders": (
        partial(fit, saving=BY_STEP, scheduled=True, wrap=lambda ours, _: {"ours": ours, "other": range(2)}),
        21,
        [STEPS, STEPS + 1],
    ),
    "Accelerate": (accelerated, 21, EVERY_STEP),
    # Accelerate fills up a last step that the ranks cannot share evenly, whatever the data set.
    "Accelerate's prepare": (partial(accelerated, prepare=True), 20, EVERY_STEP),
    "Accelerate's split_batches": (partial(accelerated, prepare=True, split_batches=True), 22, [2, STEPS]),
    "Accelerate's shards": (partial(accelerated, prepare=True, dispatch_batches=False), 23, [2, STEPS]),
    "Trainer": (partial(train, given="loader"), 21, EVERY_STEP),
    "Trainer over samples": (partial(train, given="samples"), 24, [2, STEPS]),
}


def refusals(view, folder):
    def prepared(loader, **options):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
        return accelerator.prepare(DataLoader(loader, None))

    def skipping():
        next(iter(loader := view.loader(SIZE, keys=["id"], world_size=1)))
        loader.load_state_dict(loader.state_dict())
        list(skip_first_batches(prepared(loader), 1))

    def resuming_bare():
        for stop in None, 1:
            train(view, folder / "bare", stop, given="loader", wrap=None)
            distributed.barrier()

    return {
        "no rank": lambda: view.loader(SIZE),
        "only world_size": lambda: view.loader(SIZE, world_size=2),
        "a share that is prepared": lambda: list(prepared(own_share(view))),
        "stateful": lambda: list(prepared(view.loader(SIZE, world_size=1), use_stateful_dataloader=True)),
        "skipping twice": skipping,
        "the Trainer's data set": lambda: train(view, folder / "refused", None, given="loader as data set"),
        "the Trainer's DataLoader": lambda: train(
            view, folder / "refused", None, given="loader", wrap=DataLoader
        ),
        "the Trainer resumes a bare loader": resuming_bare,
    }


def on_each_rank(folder):
    logging.disable(logging.WARNING)
    view = spillcache.open(folder / "cache")
    early = {"auto": own_share(view), "none": view.loader(SIZE)}  # as Lightning's are, before the group
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    found = {"refused": {}, "early": [batch["id"].tolist() for batch in early["auto"]]}
    for name, call in (
        refusals(view, folder) | {"no rank, before the group": early["none"].__iter__}
    ).items():
        try:
            call()
        except (ValueError, AttributeError) as error:
            found["refused"][name] = str(error)
    for number, (name, (run, count, stops)) in enumerate(RUNS.items()):
        (saved := folder / str(number)).mkdir(exist_ok=True)
        found[name] = {}
        for stop in [None, *stops]:
            found[name][stop or 0] = run(view.take(slice(count)), saved, stop).record
            distributed.barrier()
    if not rank:  # a spawned worker is in no group, and takes seconds to start
        spawned = DataLoader(own_share(view), None, num_workers=1, multiprocessing_context="spawn")
        found["spawned"] = [batch["id"].tolist() for batch in spawned]
    (folder / f"{rank}.json").write_text(json.dumps(found))
