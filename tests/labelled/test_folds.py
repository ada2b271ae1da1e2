"""Groups in every kind of split, and the assignment of folds."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from sklearn.model_selection import StratifiedGroupKFold

from bertjax.config import FinetuneConfig, Reading
from bertjax.errors import UserError
from bertjax.finetune.data import divide, read_sets
from bertjax.labelled.items import MATCH, Dataset, Item
from bertjax.labelled.schemas import CLASSIFY, EMBED, LM
from bertjax.labelled.splitting import assign_folds, halves, hold_out


def customers(seed=0, count=400, groups=60):
    """Groups of very different sizes, and three classes of which one is rare."""
    random = np.random.default_rng(seed)
    sizes = random.gamma(1.0, size=groups)
    owners = random.choice(groups, count, p=sizes / sizes.sum())
    labels = random.choice(["a", "b", "c"], count, p=[0.7, 0.25, 0.05])
    pairs = enumerate(zip(owners, labels, strict=True))
    items = [Item((f"text {n}",), str(label), group=f"g{owner}") for n, (owner, label) in pairs]
    return Dataset("own", "classify", items)


def are_together(folds, keys):
    keys = list(keys)
    return len(set(zip(keys, folds, strict=True))) == len(set(keys))


def groups_of(data):
    return {item.group for item in data.items}


def test_folds_keep_groups_whole_and_are_as_even_as_scikit_learn_s():
    ours, theirs = [], []
    for seed in range(10):
        data = customers(seed)
        labels, groups = ([getattr(i, name) for i in data.items] for name in ("label", "group"))
        folds = np.array(assign_folds(data, 5, CLASSIFY))
        assert are_together(folds, groups)
        oracle = [held for _, held in StratifiedGroupKFold(5).split(labels, labels, groups)]
        classes = np.array(labels)[:, None] == np.array(["a", "b", "c"])
        for spreads, parts in ((ours, [folds == k for k in range(5)]), (theirs, oracle)):
            spreads.append(np.std([classes[x].sum(0) / classes.sum(0) for x in parts], 0).mean())
    assert np.mean(ours) <= 1.1 * np.mean(theirs)


def test_folds_are_stratified_hold_copies_together_and_ignore_the_order():
    items = [replace(item, group="") for item in customers().items]
    items += [replace(item, texts=(item.texts[0].upper(),)) for item in items[:50]]
    data = Dataset("own", "classify", items)
    folds = assign_folds(data, 4, CLASSIFY)
    assert are_together(folds, (item.texts[0].lower() for item in items))
    counts = Counter(zip(folds, (item.label for item in items), strict=True))
    assert all(np.ptp([counts[fold, label] for fold in range(4)]) <= 1 for label in "abc")
    assert assign_folds(replace(data, items=items[::-1]), 4, CLASSIFY) == folds[::-1]


@pytest.mark.parametrize("common", [False, True])
def test_a_group_is_on_one_side_of_every_split_even_if_a_text_links_them_all(common, caplog):
    data = customers()
    thanks = [Item(("Thanks",), "a", group=group) for group in sorted(groups_of(data))]
    data = replace(data, items=data.items + thanks * common)
    train, held = hold_out(data, 0.2, CLASSIFY, balanced=True)
    assert not groups_of(train) & groups_of(held) and 60 <= len(held.items) <= 120
    first, second = halves(held, CLASSIFY)
    assert not groups_of(first) & groups_of(second)
    folds = assign_folds(data, 3, CLASSIFY)
    assert are_together(folds, (item.group for item in data.items))
    assert min(Counter(folds).values()) > 120
    assert ("only groups stay together" in caplog.text) == common


def test_a_query_stays_in_one_fold_and_an_aspect_is_in_all():
    def pairs(name, first, second, label=lambda n: "ab"[n // 5 % 2]):
        items = [Item((first(n), second(n)), label(n)) for n in range(300)]
        return Dataset("own", "classify", items, read_as=Reading(text_column=(name, "text")))

    # Shared passages link all the queries.
    texts = (lambda n: f"query {n // 10}"), (lambda n: f"passage {n % 47}")
    searched, matched = pairs("query", *texts), pairs("anchor", *texts, lambda n: MATCH)
    for data, schema in ((searched, CLASSIFY), (matched, EMBED)):
        folds = assign_folds(data, 5, schema)
        assert are_together(folds, (item.texts[0] for item in data.items))
    aspects = pairs("aspect", lambda n: f"aspect {n % 5}", lambda n: f"review {n}")
    folds = assign_folds(aspects, 5, CLASSIFY)
    assert len(set(zip(folds, (item.texts[0] for item in aspects.items), strict=True))) == 25


def test_too_few_groups_are_refused_and_no_document_of_a_group_is_cut():
    with pytest.raises(UserError, match="5 folds need at least 5 groups, and own has 3"):
        assign_folds(customers(groups=3), 5, CLASSIFY)
    with pytest.raises(UserError, match="too few groups"):
        hold_out(customers(groups=1), 0.1)
    books = [Item((f"Line of book {n}.\n" * 100,), group=f"author {n // 2}") for n in range(4)]
    train, held = hold_out(Dataset("own", "lm", books), 0.1)
    assert len(groups_of(train)) == len(groups_of(held)) == 1 and not halves(held, LM)


def test_groups_that_given_files_share_are_overlap(caplog):
    def rows(numbers):
        return [{"text": f"text {n}", "label": "ab"[n % 2], "user": n // 4} for n in numbers]

    def splits(dev, test=None, **settings):
        config = FinetuneConfig(task="classify", group_column="user", **settings)
        return divide(config, read_sets(config, rows(range(41)), dev, test))

    found = splits(rows(range(41, 61)), rows([43, 62, 70, 71]))
    assert found.trained == {"n": 3, "left_out": True} and "10" not in groups_of(found.dev[0])
    assert "3 of the 20 examples in the dev table" in caplog.text
    assert (
        "chooses the checkpoint, or belong to a group that is (1 shared group: 15)" in caplog.text
    )
    assert splits(rows(range(41, 61)), overlap="keep").trained == {"n": 3, "left_out": False}
    with pytest.raises(UserError, match=r"shared group: 10.*none is left to test on"):
        splits(rows(range(44, 60)), rows([41, 42]))
    splits([("other", "a"), ("more", "b")])
    assert "the dev table has nothing in user" in caplog.text
