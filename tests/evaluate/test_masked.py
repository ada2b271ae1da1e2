"""The masked loss on a corpus, against transformers on the same masks."""

import shutil

import pytest
import torch
import transformers

from bertjax import UserError, evaluate, finetune, pretrain
from bertjax.cli import reports
from bertjax.config import CorpusConfig, EvaluateConfig
from bertjax.evaluate import masked
from tests.checkpoints.relatives import save_relative, tokenizer_of
from tests.support import documents, exhaustive, results, small_config, write_jsonl
from tests.tiny_models import tuning_config

pytestmark = pytest.mark.usefixtures("quick_compiles")

TEXTS = documents(6, seed=11)


def scored(model, data=TEXTS, **settings):
    path, texts = ("", data) if isinstance(data, list) else (str(data), None)
    config = EvaluateConfig(model=str(model), task="mlm", data=path, mesh="data=1", **settings)
    return evaluate.run(config, data=texts)[0]


def save_bert(folder):
    tokenizer = transformers.BertTokenizer(vocab=tokenizer_of("distilbert").get_vocab())
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 3}
    sizes |= {"intermediate_size": 40, "max_position_embeddings": 64, "initializer_range": 0.3}
    sizes["vocab_size"] = len(tokenizer)
    torch.manual_seed(0)
    model = transformers.BertForMaskedLM(transformers.BertConfig(**sizes))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval()


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    save_bert(folder := tmp_path_factory.mktemp("bert"))
    return folder


@pytest.mark.parametrize(
    "family", ["bert", *map(exhaustive, ("roberta", "distilbert", "xlm-roberta", "modernbert"))]
)
def test_the_scores_are_those_of_transformers(family, tmp_path, monkeypatch):
    peer = save_bert(tmp_path) if family == "bert" else save_relative(tmp_path, family, "MaskedLM")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    make, sequences = masked.masked_sequences, []
    monkeypatch.setattr(
        masked, "masked_sequences", lambda *given: sequences.extend(make(*given)) or sequences
    )
    report = scored(tmp_path)

    logits, labels, text = [], [], []
    for tokens, marks, targets, *_ in sequences:
        assert {*tokens[marks]} == {tokenizer.mask_token_id}
        assert [tokens[0], tokens[-1]] == tokenizer("").input_ids
        logits.append(peer(input_ids=torch.tensor(tokens[None]).long()).logits[0, marks])
        labels += targets.tolist()
        tokens[marks] = targets
        text += tokens[1:-1].tolist()
    whole = [i for each in TEXTS for i in tokenizer(each, add_special_tokens=False).input_ids]
    assert text == whole and len(sequences) > len(TEXTS), "long texts are divided, and not cut"
    assert report["tokens"] == len(whole) and len(labels) == pytest.approx(0.15 * len(whole), abs=6)
    logits, labels = torch.cat(logits), torch.tensor(labels)
    loss = torch.nn.functional.cross_entropy(logits, labels)
    assert report["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert report["accuracy"] == pytest.approx((logits.argmax(-1) == labels).float().mean().item())
    entropy = torch.distributions.Categorical(labels.bincount().double()).entropy()
    assert report["baselines"]["loss"] == pytest.approx(entropy.item())


def test_the_masks_follow_the_text_and_the_seed_alone(bert, tmp_path, capsys):
    report = scored(bert)
    save_relative(tmp_path / "other", "distilbert", "MaskedLM")
    (tmp_path / "text.txt").write_text("\n".join(TEXTS))
    flags = ["--data", tmp_path / "text.txt", "--corpus.format", "lines", "--mesh", "data=2"]
    [other] = results(capsys, "evaluate", "--task", "mlm", "--model", tmp_path / "other", *flags)
    assert other["masks"] == report["masks"] and other["loss"] != report["loss"]
    sample = scored(bert, seed=1, limit=3)
    assert sample["masks"] != report["masks"] and sample["n"] == 3
    assert f"{sample['tokens']:,} of the corpus's {report['tokens']:,}" in reports.report(sample)
    assert "is not known" in reports.report(sample)


def test_it_says_what_the_run_trained_on(bert, tmp_path, caplog):
    texts, run = documents(40, seed=12), tmp_path / "run"
    data = write_jsonl(tmp_path / "text.jsonl", texts)
    settings = {"steps": 1, "objective": {"nsp": False}, "evaluation": {"examples": 0}}
    settings["optimizer"] = {"warmup_steps": 0}
    pretrain.run(small_config(init=str(bert), data=data, out=run, holdout=0.25, **settings))
    assert "trained" not in scored(run)

    own = scored(run, run / "data" / "train-0", overlap="keep")
    assert own["trained"]["n"] > own["unseen"]["n"] > 0, "the held-out documents are unseen"
    assert "flatters the scores" in caplog.text and own["exposure"]["searched"] == [str(run)]
    dropped = scored(run, texts + TEXTS, overlap="drop")
    assert dropped["trained"] == {"n": own["trained"]["n"], "left_out": True}
    assert scored(run, texts + TEXTS) == dropped
    assert dropped["n"] == own["unseen"]["n"] + scored(bert)["n"]

    config = EvaluateConfig(model=str(bert), other_models=(str(run),), task="mlm", mesh="data=1")
    first, second = evaluate.run(config, data=texts + TEXTS)
    assert first["masks"] == second["masks"] == dropped["masks"]
    gain, (low, high) = (second["difference"][key]["loss"] for key in ("scores", "intervals"))
    assert gain == pytest.approx(second["loss"] - first["loss"]) and low < gain < high
    assert first["intervals"]["loss"][0] < first["loss"] < first["intervals"]["loss"][1]

    shutil.rmtree(run / "data" / "train-0")
    assert "was not searched" in reports.report(scored(run, texts))


@pytest.mark.exhaustive
def test_a_fine_tuned_model_has_lost_its_head(bert, tmp_path):
    finetune.run(tuning_config(bert, "classify", tmp_path, steps=1, allow_unknown=True))
    save_relative(tmp_path / "modern", "modernbert", "SequenceClassification")
    for name in ("run", "modern"):
        with pytest.raises(UserError, match="masked language model's head"):
            scored(tmp_path / name)


def test_what_has_no_masked_loss_is_refused(bert, tiny_model, text):
    for model, message in (("bert", "masked language model's head"), ("gpt2", "--task lm")):
        with pytest.raises(UserError, match=message):
            scored(tiny_model(model))
    for settings, message in (({"length": 65}, "64 at most"), ({"stride": 4}, "--stride")):
        with pytest.raises(UserError, match=message):
            scored(bert, **settings)
    with pytest.raises(UserError, match="--task mlm"):
        evaluate.run(EvaluateConfig(data=str(text), corpus=CorpusConfig(format="lines")))
