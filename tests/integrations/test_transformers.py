"""`SpillTrainerMixin` gives what the Hugging Face `Trainer` gives, lazily and in data-set order."""

import errno
import gc
import weakref

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainingArguments

import spillcache
from spillcache.integrations.transformers import SpillTrainerMixin
from tests.integrations.full_disk import files_limited_to
from tests.integrations.ranks import run_on_two_ranks
from tests.support import assert_same_bits

LENGTHS = [3, 9, 2, 5, 4, 4, 7, 1, 6, 2, 3, 8, 2]
GROUPED = {"train_sampling_strategy": "group_by_length"}
BEAMS = {"num_beams": 2, "num_return_sequences": 2, "min_length": 5, "max_length": 5}


class SpillTrainer(SpillTrainerMixin, Trainer):
    pass


class Tagger(nn.Module):
    """Each token's logits depend on it alone, and are -100 for padding, so batching cannot change them."""

    def __init__(self, extras=None, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(20, 4, dtype=dtype)
        self.extras = extras or (lambda logits: {})

    def forward(self, input_ids, labels=None):
        logits = self.embed(input_ids).masked_fill(input_ids[..., None] == 0, -100)
        outputs = {"logits": logits, **self.extras(logits)}
        if labels is None:
            return outputs
        return {"loss": nn.functional.cross_entropy(logits.transpose(1, 2).float(), labels), **outputs}


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def make_data(labelled=True):
    generator = torch.Generator().manual_seed(0)
    texts = [torch.randint(1, 20, (length,), generator=generator) for length in LENGTHS]
    return [{"input_ids": text, **({"labels": text % 4} if labelled else {})} for text in texts]


def collate(samples):
    padding = {"input_ids": 0, "labels": -100}
    return {key: pad_sequence([sample[key] for sample in samples], True, padding[key]) for key in samples[0]}


def token_metrics(prediction):
    logits, labels = prediction[0], prediction[1]
    logits = logits[0] if isinstance(logits, tuple) else logits
    predicted = np.argmax(logits, axis=-1)
    real = labels != -100
    return {
        "accuracy": (predicted[real] == labels[real]).mean(),
        "hits": int(((predicted == labels) & real).sum()),
        "eval_exact": np.all((predicted == labels) | ~real, axis=1).astype(np.float32).mean().item(),
    }


def build(cls, folder, model=None, settings=None, arguments=TrainingArguments, **options):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    args = arguments(str(folder / "out"), **{"per_device_eval_batch_size": 4, **quiet, **(settings or {})})
    options = {"data_collator": collate, "compute_metrics": token_metrics, **options}
    return cls(model or Tagger(), args, **options)


def pair(folder, model=Tagger, spill_path=None, **options):
    ours = build(SpillTrainer, folder, model(), spill_path=spill_path, **options)
    return ours, build(Trainer, folder, model(), **options)


def scores(metrics):
    return {name: value for name, value in metrics.items() if not name.endswith(("time", "second"))}


def assert_same_arrays(got, expected, integers=spillcache.LazyArray):
    if expected is None:
        assert got is None
    elif isinstance(expected, np.ndarray):
        assert isinstance(got, integers if expected.dtype.kind == "i" else spillcache.LazyArray)
        assert_same_bits(got, expected)
    else:
        assert type(got) is type(expected)
        assert len(got) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same_arrays(got[key], expected[key], integers)


def assert_same_output(got, expected):
    assert_same_arrays(got[:2], expected[:2])
    assert got.metrics.keys() == expected.metrics.keys()
    assert scores(got.metrics) == pytest.approx(scores(expected.metrics))


def nested_extras(logits):
    return {"states": [logits + 1, (logits[:, 0], {"peak": logits.amax(dim=(1, 2))})]}


def unbatched_extras(logits):
    return {"aux_loss": logits.amax(), "router_logits": logits.flatten(0, 1)}


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="plain"),
        pytest.param({"model": lambda: Tagger(dtype=torch.bfloat16)}, id="bfloat16"),
        pytest.param({"model": lambda: Tagger(nested_extras)}, id="nested"),
        pytest.param({"model": lambda: Tagger(unbatched_extras)}, id="not per sample"),
        pytest.param({"preprocess_logits_for_metrics": lambda z, y: z[..., :3] + 1}, id="preprocessed"),
        pytest.param({"settings": {"dataloader_drop_last": True}}, id="drop_last"),
        pytest.param({"settings": {"eval_accumulation_steps": 2}}, id="accumulation"),
        pytest.param({"settings": {"prediction_loss_only": True}}, id="loss only"),
        pytest.param({"settings": {"per_device_eval_batch_size": 1}}, id="batches of one"),
        pytest.param({"settings": {"per_device_eval_batch_size": 64}}, id="one batch"),
    ],
)
def test_matches_the_trainer(tmp_path, options):
    ours, theirs = pair(tmp_path, **options)
    assert_same_output(ours.predict(make_data()), theirs.predict(make_data()))
    assert scores(ours.evaluate(make_data())) == pytest.approx(scores(theirs.evaluate(make_data())))


@pytest.mark.parametrize(
    "data", [Stream(make_data()), make_data(labelled=False), []], ids=["iterable", "no labels", "empty"]
)
def test_matches_the_trainer_on_other_data_sets(tmp_path, data):
    ours, theirs = pair(tmp_path)
    assert_same_output(ours.predict(data), theirs.predict(data))


def test_a_real_classifier_with_scikit_style_metrics(tmp_path):
    def model():
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
        config = transformers.BertConfig(vocab_size=20, num_labels=3, output_hidden_states=True, **sizes)
        return transformers.BertForSequenceClassification(config)

    def accuracy(prediction):
        (logits, _), labels = prediction
        return {"accuracy": (np.argmax(logits, axis=1) == labels).mean(), "classes": len(np.unique(labels))}

    def collator(samples):
        labels = torch.stack([sample["labels"][0] % 3 for sample in samples])
        return {**collate(samples), "labels": labels}

    ours, theirs = pair(tmp_path, model, compute_metrics=accuracy, data_collator=collator)
    assert_same_output(ours.predict(make_data()), theirs.predict(make_data()))


class SpillSeq2SeqTrainer(SpillTrainerMixin, Seq2SeqTrainer):
    pass


def generating(cls, folder, settings=None, **options):
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=20, decoder_start_token_id=0, initializer_factor=5.0, **sizes)
    settings = {"predict_with_generate": True, **(settings or {})}
    model = transformers.T5ForConditionalGeneration(config)
    return build(cls, folder, model, settings, Seq2SeqTrainingArguments, compute_metrics=None, **options)


def test_generated_tokens_match_the_seq2seq_trainer(tmp_path):
    ours, theirs = (generating(cls, tmp_path) for cls in (SpillSeq2SeqTrainer, Seq2SeqTrainer))
    for options in {}, BEAMS:
        options = {"max_length": 5, **options}
        assert_same_output(ours.predict(make_data(), **options), theirs.predict(make_data(), **options))


def assert_beams_follow_their_labels(folder, settings=None, **options):
    def masking(samples):
        batch = collate(samples)
        return {**batch, "attention_mask": batch["input_ids"] != 0}

    trainer = generating(SpillSeq2SeqTrainer, folder, settings, data_collator=masking, **options)
    data = make_data()
    got = trainer.predict(data, **BEAMS)
    alone = [trainer.model.generate(sample["input_ids"][None], **BEAMS) for sample in data]
    assert len({str(beams) for beams in alone}) > 2
    assert_same_bits(got.predictions[:, :5], torch.cat(alone))
    for labels, sample in zip(got.label_ids, data, strict=True):
        assert_same_bits(labels[: len(sample["labels"])], sample["labels"])


def test_several_sequences_for_each_prompt_stay_in_step_with_their_labels(tmp_path):
    assert_beams_follow_their_labels(tmp_path, GROUPED)


@pytest.mark.parametrize("fill", [lambda p: np.where(p == -100, 0, p), lambda p: np.maximum(p, 0)])
def test_a_tokenizer_decodes_the_predictions_in_compute_metrics(tmp_path, fill):
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(20)}, unk_token="w1")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="w0"
    )
    texts = []

    def decode(prediction):
        texts.append([tokenizer.batch_decode(fill(ids), skip_special_tokens=True) for ids in prediction])
        return {}

    best = {"preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1)}
    for trainer in pair(tmp_path, compute_metrics=decode, **best):
        trainer.evaluate(make_data())
    assert texts[0] == texts[1]
    assert texts[0][1] == [" ".join(f"w{i}" for i in s["labels"].tolist() if i) for s in make_data()]


def three_crops(logits):
    return {"crops": torch.stack([logits, logits + 1, logits + 2], 1).flatten(0, 1)}


def assert_crops_follow_their_samples(trainer, data, count=13):
    logits, crops = trainer.predict(data).predictions
    assert (len(logits), len(crops)) == (count, 3 * count)
    assert_same_bits(crops[::3], logits)


def test_any_output_with_several_rows_for_each_sample_follows_its_sample(tmp_path):
    assert_crops_follow_their_samples(
        build(SpillTrainer, tmp_path, Tagger(three_crops), GROUPED), make_data()
    )
    logits, _, by_token = build(SpillTrainer, tmp_path, Tagger(unbatched_extras), GROUPED).predict(
        make_data()
    )[0]
    assert_same_bits(by_token[:][by_token[:, 0] != -100], logits[:][logits[:, :, 0] != -100])


def test_an_output_that_cannot_follow_its_samples_says_so(tmp_path):
    def run(rows, **options):
        model = Tagger(lambda logits: {"load": torch.ones(rows)})
        return build(SpillTrainer, tmp_path, model, GROUPED, **options).predict(make_data()[:7])

    with pytest.raises(spillcache.SchemaError, match=r"5 for 4 samples.*'predictions/1': Field"):
        run(5)
    with pytest.raises(spillcache.SchemaError, match=r"8 for 3 samples.*'predictions/1': Field"):
        run(8)
    fields = {"predictions/1": spillcache.Field(per_sample=False)}
    assert run(8, spill_options={"fields": fields}).predictions[1].shape == (16,)


@pytest.mark.parametrize("workers", [0, 1])
def test_length_grouped_batches_read_in_data_set_order(tmp_path, workers):
    seen = []
    settings = {
        "train_sampling_strategy": "group_by_length",
        "dataloader_num_workers": workers,
        "dataloader_persistent_workers": bool(workers),
    }
    ours, theirs = pair(tmp_path, settings=settings, eval_dataset=make_data(), compute_metrics=None)
    ordered = build(Trainer, tmp_path).predict(make_data())
    assert not np.array_equal(theirs.predict(make_data()).label_ids, ordered.label_ids)

    ours.evaluate()  # Starts persistent workers before there is anything to store.
    ours.compute_metrics = lambda prediction: seen.append(tuple(prediction)) or {}
    ours.evaluate()
    ours.evaluate()
    assert_same_arrays(seen, [ordered[:2]] * 2, integers=np.ndarray)
    assert_same_arrays(ours.predict(make_data())[:2], ordered[:2])


def test_a_custom_batch_sampler_reads_in_data_set_order(tmp_path):
    class Bucketed(SpillTrainer):
        def get_test_dataloader(self, data):
            buckets = [[12, 3, 1], [0], [11, 10, 9, 8, 7], [2, 4, 6, 5]]
            return self.accelerator.prepare(DataLoader(data, batch_sampler=buckets, collate_fn=collate))

    expected = build(Trainer, tmp_path).predict(make_data())
    assert_same_arrays(build(Bucketed, tmp_path).predict(make_data())[:2], expected[:2])


def test_inputs_and_losses_reach_compute_metrics_lazily(tmp_path):
    seen = []
    for trainer in pair(
        tmp_path,
        settings={"include_for_metrics": ["inputs", "loss"]},
        compute_metrics=lambda prediction: seen.append(tuple(prediction)) or {},
    ):
        trainer.evaluate(make_data())
        assert trainer.args.include_for_metrics == ["inputs", "loss"]
    assert len(seen[0]) == 4
    assert_same_arrays(*seen, integers=np.ndarray)


def test_batch_eval_metrics(tmp_path):
    totals = []

    def total(prediction, compute_result):
        totals.append(prediction.predictions.sum().item())
        if compute_result:
            return {"total": sum(totals.pop() for _ in range(len(totals)))}
        return None

    ours, theirs = pair(
        tmp_path,
        settings={"batch_eval_metrics": True},
        compute_metrics=total,
        preprocess_logits_for_metrics=lambda logits, labels: logits + 1,
    )
    assert_same_output(ours.predict(make_data()), theirs.predict(make_data()))
    assert scores(ours.evaluate(make_data())) == scores(theirs.evaluate(make_data()))


def test_a_subclass_may_override_prediction_step(tmp_path):
    def doubling(base):
        class Doubling(base):
            def prediction_step(self, *args, **kwargs):
                loss, logits, labels = super().prediction_step(*args, **kwargs)
                return loss, logits * 2, labels

        return build(Doubling, tmp_path)

    assert_same_output(doubling(SpillTrainer).predict(make_data()), doubling(Trainer).predict(make_data()))


@pytest.mark.parametrize("batch_eval_metrics", [False, True])
def test_the_trainer_piles_up_no_outputs(tmp_path, monkeypatch, batch_eval_metrics):
    container = transformers.trainer_pt_utils.EvalLoopContainer
    add, piled = container.add, []
    monkeypatch.setattr(container, "add", lambda self, x: piled.append(x.ndim) or add(self, x))
    settings = {"batch_eval_metrics": batch_eval_metrics, "include_for_metrics": ["inputs"]}
    ours, theirs = pair(tmp_path, settings=settings, compute_metrics=None)
    ours.predict(make_data())
    assert set(piled) == {1}  # The losses alone.
    theirs.predict(make_data())
    assert set(piled) == {1, 2, 3}


def test_each_run_during_training_has_its_own_cache(tmp_path, path):
    settings = {"eval_strategy": "epoch", "num_train_epochs": 2, "save_strategy": "no", "learning_rate": 0.1}
    data = {"train_dataset": make_data(), "eval_dataset": {"a": make_data(), "b": make_data()[:5]}}
    ours, theirs = pair(tmp_path, spill_path=path, settings=settings, **data)
    ours.train()
    theirs.train()

    for got, expected in zip(ours.state.log_history, theirs.state.log_history, strict=True):
        assert scores(got) == pytest.approx(scores(expected))
    assert [spillcache.open(path / number).num_samples for number in "0123"] == [13, 5, 13, 5]
    final = theirs.predict(make_data()).predictions
    assert_same_bits(spillcache.open(path / "2")["predictions"].padded(-100), final)
    assert not np.array_equal(spillcache.open(path / "0")["predictions"].padded(-100), final)


def test_options_reach_the_cache_and_bad_ones_fail_at_once(tmp_path, path):
    options = {"fields": {"predictions": spillcache.Field(dtype="float16")}, "exclude": ["label_ids"]}
    output = build(SpillTrainer, tmp_path, spill_path=path, spill_options=options).predict(make_data())
    expected = build(Trainer, tmp_path).predict(make_data())
    assert_same_arrays(output[:2], (expected.predictions.astype(np.float16), None))
    with pytest.raises(spillcache.CacheExistsError):
        build(SpillTrainer, tmp_path, spill_path=path)
    with pytest.raises(ValueError, match="budget_gb"):
        build(SpillTrainer, tmp_path, spill_options={"budget_gb": -1})


def test_a_failure_leaves_the_cache_unfinished_and_the_trainer_usable(tmp_path, path):
    model = Tagger(lambda logits: {} if len(logits) == 4 else 1 / 0)
    trainer = build(SpillTrainer, tmp_path, model, spill_path=path)
    with pytest.raises(ZeroDivisionError):
        trainer.predict(make_data())
    with pytest.raises(spillcache.IncompleteCacheError):
        spillcache.open(path / "0")
    assert spillcache.open(path / "0", partial=True).num_samples == 12
    data = make_data()[:8]
    assert_same_output(trainer.predict(data), build(Trainer, tmp_path).predict(data))


def test_a_failed_last_commit_releases_the_path(tmp_path, path):
    model = Tagger(lambda logits: {"noise": torch.rand(len(logits), 5000)})
    trainer = build(SpillTrainer, tmp_path, model, spill_path=path)
    with pytest.raises(spillcache.WriteError) as kept, files_limited_to(20_000):
        trainer.predict(make_data())
    again = build(SpillTrainer, tmp_path, model, spill_path=path, spill_options={"mode": "w"})
    assert again.predict(make_data()).predictions[1].shape == (len(LENGTHS), 5000)
    assert kept.value.errno == errno.EFBIG  # Its traceback, and so the first cache, is alive until here.


def test_a_collator_that_drops_samples_is_told_what_to_pass(tmp_path):
    options = {"data_collator": lambda samples: collate([s for s in samples if len(s["labels"]) != 7])}
    ours, theirs = pair(tmp_path, **options)
    with pytest.raises(spillcache.SchemaError, match=r"collator.*'\*': Field\(per_sample=False\)"):
        ours.predict(make_data())
    fields = {"*": spillcache.Field(per_sample=False)}
    ours = build(SpillTrainer, tmp_path, spill_options={"fields": fields}, **options)
    assert_same_output(ours.predict(make_data()), theirs.predict(make_data()))


@pytest.mark.parametrize("pattern", ["predictions/2", "predictions", "predictions/*"])
def test_options_apply_to_an_output_that_is_not_per_sample(tmp_path, pattern):
    options = {"fields": {pattern: spillcache.Field(dtype="float16")}}
    ours = build(SpillTrainer, tmp_path, Tagger(unbatched_extras), spill_options=options)
    expected = build(Trainer, tmp_path, Tagger(unbatched_extras)).predict(make_data()).predictions[2]
    assert_same_bits(ours.predict(make_data()).predictions[2], expected.astype(np.float16))


def test_a_finished_evaluation_is_freed_without_the_garbage_collector(tmp_path):
    trainer = build(SpillTrainer, tmp_path)
    gc.collect()
    gc.disable()
    try:
        before = weakref.WeakSet(item for item in gc.get_objects() if type(item) is spillcache.SpillCache)
        trainer.evaluate(make_data())
        assert all(item in before for item in gc.get_objects() if type(item) is spillcache.SpillCache)
    finally:
        gc.enable()


def test_unjoined_batches_warn_and_stay_in_ram(tmp_path):
    trainer = build(SpillTrainer, tmp_path, settings={"eval_do_concat_batches": False}, compute_metrics=None)
    with pytest.warns(UserWarning, match="eval_do_concat_batches"):
        assert [len(batch) for batch in trainer.predict(make_data()).predictions] == [4, 4, 4, 1]


@pytest.mark.parametrize(
    "settings",
    [
        {"dataloader_num_workers": 1, "dataloader_in_order": False},
        {"accelerator_config": {"dispatch_batches": True}},
    ],
    ids=["first come", "dispatched"],
)
def test_any_way_of_loading_gives_data_set_order(tmp_path, settings):
    got = build(SpillTrainer, tmp_path, settings=settings | GROUPED).predict(make_data())
    assert_same_arrays(got[:2], build(Trainer, tmp_path).predict(make_data())[:2])


def by_length(samples):
    return collate(sorted(samples, key=lambda sample: -len(sample["input_ids"])))


def test_a_collator_that_sorts_is_undone(tmp_path):
    got = build(SpillTrainer, tmp_path, data_collator=by_length).predict(make_data())
    assert_same_arrays(got[:2], build(Trainer, tmp_path).predict(make_data())[:2])


def test_a_collator_that_refills_is_refused(tmp_path):
    def refill(samples):
        return collate([samples[0] if len(sample["labels"]) == 7 else sample for sample in samples])

    with pytest.raises(spillcache.SchemaError, match="puts another in its place"):
        build(SpillTrainer, tmp_path, data_collator=refill).predict(make_data())


def test_a_sampler_that_repeats_samples_with_other_values_is_refused(tmp_path):
    class Repeating(SpillTrainer):
        def _get_eval_sampler(self, dataset):
            return [*range(4)] * 3

    trainer = build(
        Repeating, tmp_path, preprocess_logits_for_metrics=lambda z, y: z + 50 * torch.rand(z.shape)
    )
    with pytest.raises(spillcache.SchemaError, match=r"same sample again.*per_sample=False"):
        trainer.predict(make_data())


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match=r"class Late\(SpillTrainerMixin, Trainer\)"):

        class Late(Seq2SeqTrainer, SpillTrainerMixin):
            pass


def test_two_processes(tmp_path):
    run_on_two_ranks(__name__, tmp_path)
    expected = build(Trainer, tmp_path).predict(make_data())
    assert_same_bits(spillcache.open(tmp_path / "runs" / "0")["predictions"].padded(-100), expected[0])


def assert_other_data_and_padded_means_are_refused(folder, data):
    model = Tagger(lambda logits: {"peak": logits.amax()})
    trainer = build(SpillTrainer, folder, model, spill_path=folder / "means")
    with pytest.raises(spillcache.StaleCacheError, match=r"other data|Another rank"):
        trainer.predict(data[::-1] if trainer.args.process_index else data)
    trainer.predict(data[:8])
    assert np.isfinite(spillcache.open(folder / "means" / "0").batch_mean("predictions/1"))
    trainer.predict(data)
    with pytest.raises(ValueError, match="padding"):
        spillcache.open(folder / "means" / "1").batch_mean("predictions/1")


def on_each_rank(folder):
    """Thirteen samples in batches of four leave rank 1 with three repeats, and in threes with a batch."""
    data = make_data()
    ordered = build(Trainer, folder).predict(data)
    assert len(ordered.predictions) == len(data)
    assert_other_data_and_padded_means_are_refused(folder, data)
    for spill_path in None, folder / "runs":
        options = {"spill_path": spill_path, "spill_options": {"mode": "w"}}
        for size in 4, 3:
            settings = {"per_device_eval_batch_size": size}
            ours = build(SpillTrainer, folder, settings=settings, **options)
            theirs = build(Trainer, folder, settings=settings)
            assert ours.args.world_size == 2
            assert_same_output(ours.predict(data), theirs.predict(data))
            assert_same_output(ours.predict(data[:1]), theirs.predict(data[:1]))
            assert scores(ours.evaluate(data)) == pytest.approx(scores(theirs.evaluate(data)))
        # To dispatch batches from rank 0, the default for a stream, they must all have one width.
        even = [
            {key: value[:2] for key, value in sample.items()} for sample in data if len(sample["labels"]) > 1
        ]
        for dispatch, samples in (True, even[:11]), (False, data):
            settings = {"accelerator_config": {"dispatch_batches": dispatch}}
            ours = build(SpillTrainer, folder, settings=settings, **options)
            theirs = build(Trainer, folder, settings=settings)
            assert_same_output(ours.predict(Stream(samples)), theirs.predict(Stream(samples)))
        settings = {"train_sampling_strategy": "group_by_length"}
        grouped = build(SpillTrainer, folder, settings=settings, **options).predict(data)
        assert_same_arrays(grouped[:2], ordered[:2])
        sorting = build(SpillTrainer, folder, data_collator=by_length, **options).predict(data)
        assert_same_arrays(sorting[:2], ordered[:2])
        assert_beams_follow_their_labels(folder, **options)
        for samples, count in (data, 13), (Stream(even[:11]), 11):  # The stream ends with filler.
            ours = build(SpillTrainer, folder, Tagger(three_crops), **options)
            assert_crops_follow_their_samples(ours, samples, count)
        assert_same_arrays(build(SpillTrainer, folder, **options).predict(data)[:2], ordered[:2])
