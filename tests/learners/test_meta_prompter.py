import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

import metaopt
from metaopt import MetaPrompter, Tasks
from metaopt.prompting import frozen_lm, reader
from tests.language_models import POSITIONS, byte_level, tiny, wordpiece
from tests.learners.prompter_oracle import Oracle

WORDS = {"music": "play music", "alarm": ["alarm", "wakeup"], "weather": ["rain"]}
TEXTS = {
    "music": ["play music", "play me a tune", "music", "play the music"],
    "alarm": ["set alarm", "wake me", "set the alarm", "a"],
    "weather": ["rain", "is the weather wet", "weather", "the rain"],
}
EXACT = {"rtol": 1e-8, "atol": 1e-9}


def episodes(tasks=2, batches=1, seed=0, shots=2, queries=1):
    texts = [text for own in TEXTS.values() for text in own]
    labels = [label for label, own in TEXTS.items() for _ in own]
    return metaopt.data.Episodes(texts, labels, 2, shots, queries, tasks, batches, seed)


def batch(*args, **kwargs):
    return next(iter(episodes(*args, **kwargs)))


def build(model_type="bert", words=WORDS, dtype=torch.float64, device="cpu", config=(), **options):
    masked_lm, tokenizer = tiny(model_type, dtype, **dict(config))
    options = {"pool_size": 3, "prompt_length": 2, "inner_steps": 2} | options
    learner = MetaPrompter(masked_lm.to(device), tokenizer, words, **options)
    limit = POSITIONS - 2 if model_type == "roberta" else POSITIONS
    return learner, Oracle(masked_lm, tokenizer, words, options.get("max_length", limit))


def pool_of(learner):
    return [learner.pool.keys, learner.pool.prompts]


def expected_predictions(learner, oracle, task, steps):
    adapted = oracle.adapt(pool_of(learner), task, steps, learner.inner_lr)
    return oracle.predict(adapted, task, task.query_x[0]).detach()


@pytest.mark.parametrize(
    ("model_type", "method", "words"),
    [
        ("bert", "fomaml", WORDS),
        ("bert", "maml", None),
        ("distilbert", "maml", WORDS),
        ("roberta", "bmg", WORDS),
    ],
)
def test_meta_gradients_match_a_transcription(model_type, method, words, device):
    learner, oracle = build(model_type, words, device=device, method=method, target_steps=1)
    tasks, shares = batch().to(device), torch.tensor([0.3, -1.2], device=device).double()
    losses, gradients = zip(
        *(oracle.meta_gradient(pool_of(learner), task, method, 2, 0.1) for task in tasks),
        strict=True,
    )
    gradients = [torch.stack(own, -1) for own in zip(*gradients, strict=True)]
    for learner.engine in ("loop", "batched"):
        found = learner(tasks)
        assert_close(found, torch.stack(losses), **EXACT)
        weighted = torch.autograd.grad(found @ shares, pool_of(learner))
        assert_close(weighted, [own @ shares for own in gradients], **EXACT)
        learner.closure(tasks)()
        assert_close([p.grad for p in pool_of(learner)], [g.mean(-1) for g in gradients], **EXACT)


@pytest.mark.parametrize(
    ("model_type", "config", "how"),
    [
        ("albert", {"embedding_size": 8}, "batched by similar length, 7 logits"),
        ("electra", {"embedding_size": 8}, "batched by similar length, 7 logits"),
        ("mobilebert", {"embedding_size": 8}, "batched by equal length, all logits"),
    ],
)
def test_other_architectures_run_through_their_own_forward(model_type, config, how, monkeypatch):
    monkeypatch.setattr(frozen_lm, "_CALL_TOKENS", 5)
    learner, oracle = build(model_type, config=config, inner_steps=1)
    task = batch(1)
    assert_close(learner.predict(task)[0], expected_predictions(learner, oracle, task, 1), **EXACT)
    assert how in learner.explain(task)


def test_a_changed_layer_is_not_packed():
    masked_lm, tokenizer = tiny()
    assert "packed" in MetaPrompter(masked_lm, tokenizer).explain(batch(1))
    masked_lm.bert.encoder.layer[0].register_forward_hook(lambda *call: call[-1].tanh())
    learner, task = MetaPrompter(masked_lm, tokenizer), batch(1)
    expected = expected_predictions(learner, Oracle(masked_lm, tokenizer), task, 0)
    assert_close(learner.predict(task, 0)[0], expected, **EXACT)


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize(
    ("model_type", "options"), [("bert", {}), ("roberta", {}), ("distilbert", {"max_length": 12})]
)
def test_awkward_texts(model_type, options, engine, device):
    learner, oracle = build(model_type, device=device, engine=engine, **options)
    support = ["", "rain " * 3000, "будильник 闹钟 ⏰", "a [MASK] <mask> [SEP] </s>"]
    queries = [" ", "{mask} {text}", "[MASK]", "wake me " * 50, "rain"]
    task = Tasks([support], [[0, 1, 0, 1]], [queries], classes=[["alarm", "music"]]).to(device)
    expected = expected_predictions(learner, oracle, task, 1)
    assert_close(learner.predict(task, 1)[0], expected, **EXACT)


@pytest.mark.parametrize("tokenizer", [wordpiece, byte_level])
def test_a_template_spells_what_the_tokenizer_would(tokenizer):
    tokenizer, pattern = tokenizer(), "{prompt}: the {mask} is {text}"
    template = metaopt.prompting.template.Template(tokenizer, pattern, 3, 12)
    ids, lengths, prompt_at, mask_at = template(
        ["play music", "rain " * 20], with_prompt=True, device="cpu"
    )
    whole = tokenizer.encode(f": the{tokenizer.mask_token} is play music")
    assert ids[0, :1].tolist() + ids[0, 4 : lengths[0]].tolist() == whole
    assert prompt_at.tolist() == [1, 1]
    assert ids[[0, 1], mask_at].tolist() == [tokenizer.mask_token_id] * 2
    assert (lengths[1], ids[1, -1]) == (12, tokenizer.sep_token_id)


@pytest.mark.parametrize("words", [WORDS, None])
def test_tasks_may_differ_in_size_and_in_ways(words):
    learner, oracle = build(words=words)
    items = [
        (["rain", "wake me"], [0, 1], ["the rain"], [0]),
        (["music", "rain", "a"], [0, 1, 2], ["play", "alarm"], [0, 2]),
        (["a", "rain", "set alarm"], [0, 1, 0], ["play", "rain"], [0, 1]),
    ]
    classes = [["weather", "alarm"], ["music", "weather", "alarm"], ["alarm", "weather"]]
    tasks = Tasks.from_list(items, classes=classes)
    expected = [expected_predictions(learner, oracle, task, 1) for task in tasks]
    assert_close(list(learner.predict(tasks, 1)), expected, **EXACT)
    losses = [F.nll_loss(own, y) for own, y in zip(expected, tasks.query_y, strict=True)]
    scores = metaopt.evaluate(
        learner, [tasks, tasks[1:]], F.nll_loss, inner_steps=1, progress=False
    )
    assert_close(scores.per_task, torch.stack(losses + losses[1:]), **EXACT)


@pytest.mark.parametrize("words", [["rain", "alarm"], None])
def test_labels_need_no_classes_if_they_cover_the_label_words(words):
    learner, _ = build(words=words)
    fields = [["rain", "wake me"]], [[0, 1]], [["the rain"]]
    assert_close(learner.predict(Tasks(*fields)), learner.predict(Tasks(*fields, classes=[[0, 1]])))


def test_hard_weight_mixes_the_two_verbalizers():
    masked_lm, tokenizer = tiny()

    def probabilities(words, **options):
        torch.manual_seed(0)
        learner = MetaPrompter(masked_lm, tokenizer, words, prompt_words="the rain", **options)
        return learner.predict(batch(), 0).exp()

    soft, hard, mixed = (probabilities(WORDS, hard_weight=weight) for weight in (0, 1, 0.2))
    assert_close(mixed, 0.8 * soft + 0.2 * hard)
    assert_close(soft, probabilities(None))
    sharper = probabilities(None, readout=metaopt.nn.PrototypeHead("cosine", 20))
    assert_close(sharper, F.normalize(soft**2, p=1, dim=2))


def test_inner_batches_that_miss_a_class_have_finite_second_derivatives():
    learner, _ = build(method="maml", inner_batch_size=1)
    learner.closure(batch())()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in learner.parameters())


def test_adapt_gives_an_independent_classifier_of_strings(device):
    learner, _ = build(device=device)
    task = batch(1, queries=2).to(device)
    expected = learner.predict(task)[0]
    with torch.inference_mode():
        labels = task.support_y[0].tolist()
        classifier = learner.adapt(task.support_x[0], labels, classes=task.classes[0])
    torch.nn.init.zeros_(learner.pool.prompts)
    learner.float()
    assert_close(classifier(task.query_x[0]), expected, **EXACT)
    assert_close(classifier(task.query_x[0][2:3]), expected[2:3], **EXACT)
    with pytest.raises(TypeError, match="must be a list of strings"):
        classifier("rain")


def test_only_the_pool_trains_and_is_saved():
    masked_lm, tokenizer = tiny(dtype=torch.float32)
    before = copy.deepcopy(masked_lm.state_dict())
    learner = MetaPrompter(masked_lm, tokenizer, WORDS, inner_steps=1)
    assert sum(param.numel() for param in learner.parameters()) == 8 * (8 + 1) * 16
    with torch.inference_mode():  # the cache that this fills must serve training
        untrained = metaopt.evaluate(learner, episodes(4), F.nll_loss, progress=False)
    optimizer = torch.optim.Adam(learner.parameters(), lr=0.05)
    for _ in range(20):
        optimizer.step(learner.closure(batch(4)))
    trained = metaopt.evaluate(learner, episodes(4), F.nll_loss, progress=False)
    assert trained.mean < 0.9 * untrained.mean

    assert_close(masked_lm.state_dict(), before, rtol=0, atol=0)
    assert masked_lm.training
    assert all(param.requires_grad and param.grad is None for param in masked_lm.parameters())
    assert type(masked_lm.cls.predictions.decoder) is torch.nn.Linear

    torch.save(learner.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert set(state) == {"model.pool.keys", "model.pool.prompts", "_extra_state"}
    fresh = MetaPrompter(masked_lm, tokenizer, WORDS, inner_steps=1)
    fresh.load_state_dict(state)
    for twin in (fresh, copy.deepcopy(learner), pickle.loads(pickle.dumps(learner))):
        assert_close(twin.predict(batch()), learner.predict(batch()))


def test_storm_evaluates_both_points_in_one_pass():
    learner, _ = build(inner_steps=1)
    twin = copy.deepcopy(learner)
    fused, plain = (metaopt.optim.STORM(own.parameters(), lr=0.1) for own in (learner, twin))
    for tasks in episodes(batches=3):
        fused.step(learner.closure(tasks))
        plain.zero_grad()
        with plain.previous():
            twin(tasks).mean().backward()
        twin(tasks).mean().backward()
        plain.step()
    assert_close(pool_of(learner), pool_of(twin), **EXACT)


def test_weightings_combine_the_tasks_gradients():
    learner, _ = build(inner_steps=1)
    tasks, shares = batch(3), torch.tensor([0.5, 0, 2]).double()
    expected = torch.autograd.grad(learner(tasks) @ shares, pool_of(learner))
    learner.closure(tasks, weighting=lambda gram: shares)()
    assert_close([param.grad for param in pool_of(learner)], list(expected))

    learner.closure(tasks)()
    mean = learner.pool.prompts.grad.clone()
    learner.closure(tasks, metaopt.weighting.SIMOL())()  # its weights start at 1
    assert_close(learner.pool.prompts.grad, mean)


def test_queries_are_computed_once_and_never_stale(monkeypatch):
    masked_lm, tokenizer = tiny()
    learner, counts = MetaPrompter(masked_lm, tokenizer), []
    masked_lm_copy = learner.model.reader.lm.embedding
    masked_lm_copy.register_forward_pre_hook(lambda _, ids: counts.append(len(ids[0])))
    first = learner.prompt_weights(["rain", "music", "rain"])
    assert_close(learner.prompt_weights(["music", "a", "rain"])[::2], first[1:])
    assert counts == [2, 1]

    with torch.no_grad():
        masked_lm.bert.embeddings.word_embeddings.weight.normal_()
    query, _ = Oracle(masked_lm, tokenizer).at_mask("rain", None, 0)
    assert_close(learner.prompt_weights(["rain"])[0], (learner.pool.keys @ query / 4).softmax(0))

    monkeypatch.setattr(reader, "_MOST_CACHED", 1)
    learner.prompt_weights(["music"])
    assert list(learner.model.reader._queries) == ["rain"]


def test_prompts_start_as_the_embeddings_of_words():
    def starts(**options):
        return {token for own in build(**options)[0].nearest_tokens() for token in own}

    assert starts(prompt_words=["rain", "the"], pool_size=8) == {"rain", "the"}
    assert starts(words=["alarm", "play music"], pool_size=20) == {"alarm", "play", "music"}
    assert not starts(words=None, pool_size=200) & set(wordpiece().all_special_tokens)


def test_a_pool_of_one_is_a_single_prompt():
    learner, oracle = build(pool_size=1)
    task = batch(1)
    assert_close(learner.predict(task)[0], expected_predictions(learner, oracle, task, 2), **EXACT)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
def test_lower_precisions_keep_a_float32_pool(precision, device, monkeypatch):
    monkeypatch.setattr(metaopt.ops.precision, "ONEDNN_PRODUCT", 1)
    masked_lm, tokenizer = tiny()
    options = {"inner_steps": 1, "inner_lr": 0.01, "method": "maml"}
    exact = MetaPrompter(masked_lm.to(device), tokenizer, WORDS, **options)
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    learner = MetaPrompter(masked_lm.to(dtype), tokenizer, WORDS, **options)
    learner.load_state_dict(exact.state_dict())
    tasks = batch().to(device)
    exact.closure(tasks)()
    with torch.autocast(device.type, torch.bfloat16, enabled=precision == "autocast"):
        learner.closure(tasks)()
    found, expected = learner.pool.prompts.grad, exact.pool.prompts.grad
    assert found.dtype is torch.float32
    assert (found - expected).norm() < (1e-4 if precision == "float32" else 0.15) * expected.norm()


def test_to_moves_the_language_model_but_not_the_users(device):
    masked_lm, tokenizer = tiny(dtype=torch.float32)
    learner, task = MetaPrompter(masked_lm, tokenizer, WORDS), batch(1)
    learner.predict(task, 0)
    learner.to(device, torch.float64)
    assert (masked_lm.dtype, masked_lm.device.type) == (torch.float32, "cpu")
    oracle, task = Oracle(masked_lm.to(device, torch.float64), tokenizer, WORDS), task.to(device)
    expected = expected_predictions(learner, oracle, task, 0)
    assert_close(learner.predict(task, 0)[0], expected, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "reptile"}, "method must be one of"),
        ({"template": "{text} {mask}"}, "template must hold each of"),
        ({"prompt_length": POSITIONS}, "leaves a text no room"),
        ({"pool_size": 0}, "pool_size must be"),
        ({"hard_weight": 1.5}, "hard_weight must be"),
        ({"words": ["rain", "闹钟"]}, "cannot spell the word '闹钟'"),
        ({"words": ["rain", []]}, "must not be empty"),
        ({"words": ["rain", 3]}, "must be a string or a list of strings"),
        ({"words": "rain"}, "must give the words of each class"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(**options)


def test_other_models_and_tokenizers_are_refused():
    masked_lm, tokenizer = tiny()
    classifier = transformers.BertForSequenceClassification(masked_lm.config)
    for model in (masked_lm.bert, classifier, "bert-base-uncased"):
        with pytest.raises(TypeError, match="AutoModelForMaskedLM"):
            MetaPrompter(model, tokenizer)
    with pytest.raises(ValueError, match="the tokenizer has"):
        MetaPrompter(masked_lm, byte_level())
    with pytest.raises(ValueError, match="have a mask token"):
        MetaPrompter(masked_lm, None)


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        (Tasks([["a", "b"]], [[0, 1]], [["a"]], [[0]]), "say which classes they stand for"),
        (Tasks([["a"]], [[0]], [["a"]], [[0]], classes=[["news"]]), "no entry for class 'news'"),
        (Tasks([["a"]], [[1]], [["a"]], [[0]], classes=[["music"]]), "has the label 1"),
        (Tasks([["a"]], [[0.0]], [["a"]], [[0]]), "one int64 label"),
        (Tasks([["a"]], [[0]], classes=[["music"]]), "no query set"),
        (Tasks(torch.ones(1, 2), torch.ones(1, 2)), "Tasks of strings"),
    ],
)
def test_bad_tasks_are_named(tasks, message):
    learner, _ = build()
    with pytest.raises((TypeError, ValueError), match=message):
        learner.closure(tasks)()
    assert learner.pool.prompts.grad is None


def test_other_learners_refuse_strings():
    with pytest.raises(TypeError, match="only MetaPrompter takes tasks of strings"):
        metaopt.MAML(torch.nn.Linear(1, 1), F.mse_loss)(batch())


def test_importing_metaopt_does_not_import_transformers():
    code = "import sys, metaopt; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_numbered_label_words_go_by_their_numbers():
    def predict(words):
        torch.manual_seed(0)
        tasks = Tasks([["play music", "rain"]], [[0, 1]], [["the weather"]])
        return build(words=words)[0].predict(tasks)

    assert_close(predict({1: "rain", 0: "music"}), predict(["music", "rain"]), **EXACT)
    with pytest.raises(ValueError, match="no entry for class 0"):
        predict({1: "music", 2: "rain"})
    with pytest.raises(ValueError, match="must give the words"):
        predict({"music", "rain"})


def test_casting_to_a_half_type_leaves_the_pool_in_float32():
    learner, _ = build(dtype=torch.float32)
    keys = learner.pool.keys.detach().clone()
    assert learner.to(torch.bfloat16).closure(batch())().isfinite()
    assert_close(learner.pool.keys.detach(), keys, rtol=0, atol=0)


def test_a_template_may_name_special_tokens_other_than_the_mask():
    template = build(template="{text} [SEP] {prompt} {mask}")[0].model.reader.template
    ids = template(["rain"], with_prompt=False, device="cpu").ids[0, :5]
    assert wordpiece().convert_ids_to_tokens(ids) == ["[CLS]", "rain", "[SEP]", "[MASK]", "[SEP]"]
    with pytest.raises(ValueError, match="must mark the mask"):
        build(template="{text} [MASK] {prompt} {mask}")


def test_bfloat16_does_not_hide_that_padding_changes_a_model():
    options = {"dtype": torch.bfloat16, "template": "{mask} music: {prompt} {text}"}
    assert not build("convbert", **options)[0].model.reader.lm.can_pad


def test_texts_are_refused_in_the_users_cuda_graph(monkeypatch):
    learner, _ = build(words=None)
    fitted = learner.adapt(["rain", "music"], [0, 1])
    monkeypatch.setattr("metaopt.prompting.model.is_captured", lambda device: True)
    for call, texts in [(learner.closure, batch()), (learner.predict, batch()), (fitted, ["rain"])]:
        with pytest.raises(RuntimeError, match="tokenized on the host"):
            call(texts)
