"""What a loader must know of the `DataLoader` that Accelerate's `prepare` puts around it.

That one counts epochs from 0, shares the batches out among the processes itself, and fetches a step ahead.
"""

from typing import Any

from spillcache._view.training import callers

FOR_THE_TRAINER = (
    "have its get_train_dataloader return Accelerate's DataLoaderShard(loader, batch_size=None)."
)
_UNPREPARED = (
    "leave the loader out of prepare: iterate over view.torch(accelerator.device).loader(..., rank='auto'), "
    "and give it to accelerator.register_for_checkpointing."
)


def caller() -> Any:
    """The prepared `DataLoader` whose pass made the current call, or `None`."""
    iterating = (found["self"] for found in callers.variables("accelerate.data_loader", "__iter__"))
    return next((each for each in iterating if hasattr(each, "iteration")), None)


def check_trainer() -> None:
    """As the Trainer counts its steps, refuse a `DataLoader` that it would resume in another order."""
    for found in callers.variables("transformers.trainer", "set_initial_training_values"):
        if not hasattr(found["dataloader"], "set_epoch"):
            raise ValueError(
                "the Trainer cannot set the epoch through this DataLoader, so a resumed run would repeat "
                f"and skip samples. Instead, {FOR_THE_TRAINER} It takes num_workers too."
            )


def check(prepared: Any, ranks: int, *, resumed: bool) -> None:
    """Refuse what would drop, repeat or misshape samples. `ranks` is how many the loader deals to."""
    if prepared.batch_size not in (None, 1):
        raise ValueError(
            f"the loader gives whole batches, and this DataLoader would stack {prepared.batch_size} of them. "
            "Pass batch_size=None. Give the Trainer view.samples with data_collator=view.collator(), or "
            + FOR_THE_TRAINER
        )
    if ranks > 1 and _processes(prepared) > 1:
        raise ValueError(
            f"Accelerate shares out this loader's batches, which are only one share of {ranks} already. "
            f"Make the loader with world_size=1, or {_UNPREPARED}"
        )
    if prepared.use_stateful_dataloader and (prepared.num_workers or _group(prepared) > 1):
        raise ValueError(
            "with workers or several processes, use_stateful_dataloader cannot resume this loader where it "
            f"stopped. Turn that off, or {_UNPREPARED}"
        )
    if resumed and prepared.skip_batches:
        raise ValueError(
            "the loader's state skips the batches that were taken. Leave out skip_first_batches."
        )


def taken(prepared: Any, fetched: int) -> int:
    """How many of the batches that were fetched in this pass have reached the training loop."""
    group = _group(prepared)
    return fetched if prepared.end_of_dataloader else max(0, fetched - 1) // group * group


def _group(prepared: Any) -> int:
    """How many of the loader's batches make one step."""
    return 1 if getattr(prepared, "split_batches", False) else _processes(prepared)


def _processes(prepared: Any) -> int:
    """How many share the batches: those that a dispatcher sends to, or that each pick from the data set."""
    return getattr(getattr(prepared, "state", prepared.dataset), "num_processes", 1)
