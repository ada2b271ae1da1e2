"""What the tables ask for, without running it."""

import dataclasses

import numpy as np
import pytest

import bertjax
from bertjax.batching.order import Order
from bertjax.config import ComputeConfig, PretrainConfig, ReproduceConfig
from bertjax.config.fields import flatten, with_added
from bertjax.errors import UserError
from bertjax.evaluate.zero_shot import find_protocol
from bertjax.finetune import recipes
from bertjax.finetune.data import read_splits
from bertjax.io.files import digest
from bertjax.kernels.attention import visible
from bertjax.labelled.subjects import find_subject
from bertjax.models.transformer import attention_specs
from bertjax.presets import load_config
from bertjax.pretrain.phases import stage_starts
from bertjax.pretrain.recipe import with_recipe
from bertjax.pretrain.resolving import check_lengths, default_task
from bertjax.reproduce.data_sets import read_sets
from bertjax.reproduce.jobs import jobs_for, pretraining_config
from bertjax.reproduce.paper_tables import load_table, table_names
from bertjax.reproduce.runner import Runner
from bertjax.upgrades import dotted
from tests.reproduce.miniatures import write_all
from tests.support import batches_of


def configs_of(name, tmp_path, scale="paper", **settings):
    """For each row, the distinct configs of its jobs by command."""
    table, config = load_table(name, scale == "small"), ReproduceConfig(scale=scale, **settings)
    sets = read_sets(table.sets)
    runner, found = Runner(config, sets, tmp_path), {}
    for cell in table.cells:
        for job in (j for last in jobs_for(cell.recipe, sets, config) for j in last.with_earlier()):
            paths = {"tasks": {}} if job.command == "probe" else {}
            commands = found.setdefault(cell.row, {}).setdefault(job.command, {})
            commands[job.name] = commands.get(job.name) or runner.config_of(job, paths)
    return {row: {k: list(v.values()) for k, v in each.items()} for row, each in found.items()}


@pytest.mark.parametrize("scale", ["paper", "small"])
def test_every_job_of_every_table_has_a_valid_config(scale, tmp_path):
    for name in table_names():
        rows = configs_of(name, tmp_path, scale, compute=ComputeConfig(kernels="reference"))
        assert rows
        for command, configs in (each for row in rows.values() for each in row.items()):
            assert command == "prepare" or {c.compute.kernels for c in configs} == {"reference"}
        for config in (each for row in rows.values() for each in row.get("pretrain", ())):
            check_lengths(config)
            default_task(config)


def test_every_job_keeps_its_paper_s_protocol_whatever_suits_a_user_s_own_data(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("bertjax.pretrain.recipe.is_store", lambda path: True)
    for row in (row for name in table_names() for row in configs_of(name, tmp_path).values()):
        for config in row.get("pretrain", ()):
            in_steps = dataclasses.replace(
                config, objective=config.objective.with_boundaries(config.steps)
            )
            assert not config.evaluation.keep_best and with_recipe(config) == in_steps
            assert config.holdout_by == "position"
        for config in row.get("finetune", ()):
            # Only a benchmark gets the paper's optimizer, rate, epochs and length.
            assert find_subject(config.task).benchmark and config.overlap == "keep"
            assert config.evaluation.every == 1_000_000
        for config in row.get("evaluate", ()):
            assert find_protocol(config.task) or config.overlap == "keep"
        assert all(config.keep_seen for config in row.get("probe", ()))
    [short] = configs_of("bert-ablation", tmp_path, steps=20_000)["Base"]["pretrain"]
    assert with_recipe(short).optimizer.warmup_steps == 10_000


def test_a_pretraining_job_has_no_setting_that_an_earlier_one_lacked():
    """Or a folder of earlier results would refuse further rows."""
    earlier, now = dotted(with_added(PretrainConfig, {})), flatten(pretraining_config({}))
    changed = [name for name, value in earlier.items() if digest(value) != digest(now[name])]
    assert earlier and changed == []


def test_the_papers_averages_follow_from_their_other_values():
    means = 0
    for table in map(load_table, table_names()):
        for cell in (cell for cell in table.cells if cell.recipe.mean_of and cell.paper):
            parts = [
                c.paper
                for c in table.cells
                if c.row == cell.row and c.column in cell.recipe.mean_of
            ]
            assert np.mean(parts) == pytest.approx(cell.paper, abs=0.11)
            means += 1
    assert means == 7


def batch_of(config, prepared, cache):
    corpus, tokenizer = prepared
    examples = default_task(config).examples(corpus, tokenizer, 64, cache, config.model)
    return batches_of(examples, 600, 64).load(0).batch


def test_the_ablations_differ_in_attention_and_objective(prepared, tmp_path):
    rows = configs_of("bert-ablation", tmp_path)
    ids, found = np.ones((1, 3), int), {}
    for name, row in rows.items():
        for config in row["pretrain"]:
            batch = batch_of(config, prepared, tmp_path)
            sees = np.asarray(visible(ids, ids, attention_specs(config.model)[0]))[0, 0, 1].tolist()
            found.setdefault(name, []).append((sees, sorted(batch.tables), bool(batch.types.any())))
    left, right = ([True, True, False], [], False), ([False, True, True], [], False)
    assert found == {
        "Base": [([True] * 3, ["mlm", "nsp"], True)],
        "No NSP": [([True] * 3, ["mlm"], False)],
        "LTR & No NSP": [left],
        "+ BiLSTM": [left],
        "LTR + RTL": [left, right],
    }
    assert rows["+ BiLSTM"]["pretrain"] == rows["LTR & No NSP"]["pretrain"]
    heads = {name: row["finetune"][0].head for name, row in rows.items()}
    assert [name for name, head in heads.items() if head.kind == "bilstm"] == ["+ BiLSTM"]
    assert heads["LTR + RTL"].partner == rows["LTR + RTL"]["pretrain"][1].out


def test_each_masking_row_shows_its_targets_as_its_name_says(prepared, tmp_path):
    rows = configs_of("bert-masking", tmp_path)
    assert len(rows) == 6
    for name, row in rows.items():
        batch = batch_of(row["pretrain"][0], prepared, tmp_path)
        table = {key: values.ravel() for key, values in batch.tables["mlm"].items()}
        used = table["weight"] > 0
        shown, labels = batch.tokens.ravel()[table["slot"][used]], table["label"][used]
        masked, same = np.mean(shown == prepared[1].specials.mask), np.mean(shown == labels)
        shares = 100 * np.array([masked, same, 1 - masked - same])
        np.testing.assert_allclose(shares, list(map(int, name.split("/"))), atol=2.5)


def test_three_tables_share_one_pretrained_baseline(tmp_path):
    rows = {"bert-ablation": "Base", "bert-size": "L12 H768 A12", "bert-masking": "80/10/10"}
    assert len({configs_of(t, tmp_path)[row]["pretrain"][0] for t, row in rows.items()}) == 1


def test_each_ernie_row_goes_through_its_stages(tmp_path):
    found = {}
    for name, row in configs_of("ernie-masking", tmp_path).items():
        [config] = row["pretrain"]
        order = Order([10], [1], 0, stages=stage_starts(config))
        stages = [order.picks(int(config.steps * at), 1)[0][2].stage for at in (0.1, 0.6, 0.9)]
        found[name] = [config.objective.stages[stage] for stage in stages]
    assert found == {
        "Characters": ["basic"] * 3,
        "+ phrases": ["basic", "phrase", "phrase"],
        "+ entities": ["basic", "phrase", "entity"],
    }


def test_transfer_is_trained_and_chosen_in_english_alone(tmp_path):
    for name in ("mbert-xnli", "mbert-pawsx"):
        row = configs_of(name, tmp_path)["Zero-shot"]
        assert [config.language for config in row["finetune"]] == ["en"]
        assert {config.model for config in row["evaluate"]} == {row["finetune"][0].out}


def test_gpt_is_tuned_as_in_its_paper(tmp_path):
    write_all(tmp_path)
    gpt = load_config("gpt").model
    for name, row in configs_of("gpt-ablation", tmp_path).items():
        tasks = {config.task: config for config in row["finetune"]}
        for task in ("rte", "mrpc", "cola", "stsb"):
            config = dataclasses.replace(tasks[task], data=str(tmp_path / "glue"))
            config = recipes.with_recipe(config, read_splits(config), gpt, markers=(1, 2, 3))
            optimizer = config.optimizer
            assert config.model == "openai-community/openai-gpt"
            assert (config.epochs, config.batch_size, config.length) == (3, 32, 512)
            assert (optimizer.learning_rate, optimizer.warmup_share) == (6.25e-5, 0.002)
            assert (optimizer.epsilon, optimizer.weight_decay, optimizer.clip_norm) == (
                1e-8,
                0.01,
                1,
            )
            assert config.dropout == config.attention_dropout == config.head.dropout == 0.1
            assert config.both_orders == (task in ("mrpc", "stsb"))
            assert config.lm_weight == (0 if name == "No auxiliary LM" else 0.5)
            assert config.from_scratch == (name == "No pretraining")


def test_the_tiny_ablations_rows_differ_only_as_their_names_say(tmp_path):
    rows = configs_of("bert-ablation-tiny", tmp_path)
    base = flatten(rows["Base"]["pretrain"][0])
    changes = {
        name: {key for key, x in flatten(row["pretrain"][0]).items() if x != base[key]} - {"out"}
        for name, row in rows.items()
    }
    assert changes == {
        "Base": set(),
        "No NSP": {"objective.nsp"},
        "LTR & No NSP": {"objective.kind", "model.direction"},
        "No pretraining": set(),
    }
    for name, row in rows.items():
        assert [c.from_scratch for c in row["finetune"]] == [name == "No pretraining"] * 9


def test_the_list_estimates_bert_base_near_its_known_cost():
    costs = {entry["table"]: entry["estimated_flops"] for entry in bertjax.reproduce.tables()}
    # Six runs of a million steps of 256 examples, of 128 tokens and for a tenth of 512.
    assert costs["bert-masking"] == pytest.approx(6 * 6 * 88e6 * 256e6 * 166.4, rel=0.05)
    small = bertjax.reproduce.tables(ReproduceConfig(scale="small"))
    assert all(0 < entry["estimated_flops"] < costs[entry["table"]] for entry in small)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('rows = [{name = "a", modle = "b"}]', "Did you mean model"),
        ('rows = [{name = "a", like = "bert-bas"}]', "Did you mean bert-base"),
        ('rows = [{name = "a", like = "gpt2", test = "lambda"}]', "set lambda that is not known"),
        ('rows = [{name = "a", like = "gpt2"}]', "a set to train or to test on"),
        ('rows = [{name = "a", paper = [1, 2]}]', "one paper value"),
        ('rows = [{name = "a"}, {name = "A"}]', "a name of its own"),
        ('rows = [{name = "a"}]\ncontrasts = [["a", "b"]]', "names b, which is no row"),
        ('rows = [{name = "a"}]\ncontrasts = ["ab"]', "pairs of two rows"),
        ("", "each of the rows"),
    ],
)
def test_a_mistake_in_a_table_is_named(tmp_path, content, message):
    (tmp_path / "t.toml").write_text(f'columns = [{{name = "c"}}]\n{content}')
    with pytest.raises(UserError, match=f"t.toml.*{message}"):
        load_table(str(tmp_path / "t.toml"))
