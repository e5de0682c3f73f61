"""What real `transformers` models return is stored as it comes, and equals keeping it in a list."""

from collections.abc import Mapping

import pytest
import torch
import transformers

import spillcache
from spillcache import Field, Rows, SpillCache
from tests.batch.refusal import assert_refused
from tests.support import assert_same_bits, assert_same_rows, assert_same_tree

VOCABULARY = 20_000  # wide enough for a few batches of logits to outgrow the small budget
WIDTHS = [(8, 11), (8, 11), (8, 17), (3, 5)]


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(params=["under the budget", "spilled and reopened"])
def store(request, path):
    def store(outputs, **options):
        spilled = request.param != "under the budget"
        with SpillCache(path, budget_gb=0.016 if spilled else 1, **options) as cache:
            for output in outputs:
                cache.append(output)
            assert cache.stats().spilled == spilled
            view = cache.view()
        return spillcache.open(path) if spilled else view

    return store


def tokens(size, width):
    mask = torch.arange(width) < torch.randint(1, width + 1, (size, 1))
    return {"input_ids": torch.randint(1, 100, (size, width)) * mask, "attention_mask": mask.long()}


def tensors_in(output, path=""):
    if isinstance(output, torch.Tensor):
        yield path[1:], output
    elif isinstance(output, Mapping | tuple):
        for key, child in output.items() if isinstance(output, Mapping) else enumerate(output):
            yield from tensors_in(child, f"{path}/{key}")


def assert_equals_the_list(view, outputs):
    kept = [dict(tensors_in(output)) for output in outputs]
    assert list(view.fields) == list(kept[0])
    for path, field in view.fields.items():
        assert_same_rows(field, [row for batch in kept for row in torch.atleast_1d(batch[path])])
    for batch, expected in zip(view.torch().batches, kept, strict=True):
        assert_same_tree(dict(tensors_in(batch)), expected)


@pytest.fixture
def gpt2():
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def test_a_causal_language_model_with_everything_switched_on(store, gpt2):
    batches = [tokens(*shape) for shape in WIDTHS]
    outputs = [
        gpt2(**batch, labels=batch["input_ids"], output_hidden_states=True, output_attentions=True)
        for batch in batches
    ]
    with pytest.warns(UserWarning, match="key-value cache") as caught:
        view = store(outputs)
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert {"loss", "logits", "hidden_states/2", "attentions/1"} <= set(view.fields)
    assert_equals_the_list(view, outputs)
    assert_same_bits(view.samples[-1]["attentions"][1], outputs[-1].attentions[1][-1])


def test_a_language_model_that_returns_a_tuple(store, gpt2):
    outputs = [gpt2(**tokens(*shape), return_dict=False) for shape in WIDTHS]
    with pytest.warns(UserWarning, match="key-value cache"):
        view = store(outputs)
    assert_equals_the_list(view, outputs)
    assert view.batches[0][1] is None


def test_asking_for_the_logits_alone_gives_no_warning(store, gpt2):
    outputs = [gpt2(**tokens(8, 11)) for _ in range(3)]
    assert_same_bits(
        store(outputs, keys=["logits"])["logits"], torch.cat([output.logits for output in outputs])
    )


def test_the_scores_of_generate_are_refused_with_a_fix_that_works(gpt2):
    short, long = (
        gpt2.generate(
            torch.ones(2, 3, dtype=torch.long),
            attention_mask=torch.ones(2, 3),
            min_new_tokens=steps,
            max_new_tokens=steps,
            pad_token_id=0,
            use_cache=False,
            output_scores=True,
            return_dict_in_generate=True,
        )
        for steps in (2, 4)
    )
    assert_refused(long, "scores", "torch.stack", good=short)
    with SpillCache() as cache:
        for output in short, long:
            cache.append(torch.stack(output.scores, dim=1))
    assert_same_bits(cache.view()["output"][3], torch.stack(long.scores)[:, 1])


def test_an_encoder_decoder(store):
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=16,
        d_kv=8,
        d_ff=16,
        num_layers=2,
        num_heads=2,
        decoder_start_token_id=0,
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager").eval()
    outputs = [
        model(
            **tokens(size, width + 2),
            labels=tokens(size, width)["input_ids"],
            output_hidden_states=True,
            output_attentions=True,
        )
        for size, width in WIDTHS
    ]
    with pytest.warns(UserWarning, match="key-value cache") as caught:
        view = store(outputs)
    assert len(caught) == 1
    assert {"cross_attentions/1", "encoder_last_hidden_state", "decoder_hidden_states/2"} <= set(view.fields)
    assert_equals_the_list(view, outputs)


def test_a_token_classifier_under_dynamic_padding(store):
    config = transformers.BertConfig(
        vocab_size=100, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    config.num_labels = 500
    model = transformers.BertForTokenClassification(config).eval()
    batches = [tokens(4 * size, 6 * width) for size, width in WIDTHS]
    logits = [model(**batch).logits for batch in batches]
    masks = [batch["attention_mask"] for batch in batches]
    view = store(
        [{"padded": x, "real": Rows(x, mask=mask), "half": x} for x, mask in zip(logits, masks, strict=True)],
        fields={"half": Field(dtype=torch.bfloat16)},
    )
    real = [x[mask.bool()] for x, mask in zip(logits, masks, strict=True)]
    assert_same_rows(view["padded"], [row for x in logits for row in x])
    assert_same_rows(view["half"], [row for x in logits for row in x.bfloat16()])
    assert_same_rows(view["real"], list(torch.cat(real).split([int(row.sum()) for m in masks for row in m])))
    assert_same_bits(view["real"].joined.argmax(axis=1), torch.cat(real).argmax(dim=1))


def test_a_detector_and_its_post_processed_results(store):
    config = transformers.YolosConfig(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        image_size=[32, 32],
        num_detection_tokens=50,
        num_labels=5,
        initializer_range=0.5,
    )
    model = transformers.YolosForObjectDetection(config).eval()
    model.vit.embeddings.detection_tokens.normal_()  # they start alike, and would all find the same box
    processor = transformers.YolosImageProcessorPil()
    outputs = [model(torch.randn(64, 3, 32, 32)) for _ in range(3)]
    threshold = outputs[0].logits.softmax(-1)[..., :-1].amax(dim=(1, 2)).median().item()
    results = [
        processor.post_process_object_detection(output, threshold, [(480, 640)] * 64) for output in outputs
    ]
    images = [image for batch in results for image in batch]
    assert {0, 1} < {len(image["boxes"]) for image in images}

    masks = torch.rand(64, 200, 200)  # what makes a detector's output large
    view = store([{"detections": batch, "masks": masks} for batch in results])
    assert_same_tree([sample["detections"] for sample in view.samples], images)
    assert_same_rows(view["detections"]["boxes"], [image["boxes"] for image in images])
    assert_same_bits(view["detections/scores"].joined, torch.cat([image["scores"] for image in images]))

    with SpillCache() as bare:
        for batch in results:
            bare.append(batch)
    assert_same_tree(bare.view().samples, images)
