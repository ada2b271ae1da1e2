"""prepare and train-tokenizer, given an --out that holds earlier work."""

import stat

import pytest

import bertjax
from bertjax.config import PrepareConfig, TokenizerConfig, VocabularyConfig
from bertjax.errors import UserError
from bertjax.io import files
from bertjax.prepare.building import tokenizer_folder
from bertjax.prepare.store import check_shard, open_store
from bertjax.tokenizer.loading import load_tokenizer
from tests.kills import contents, remains
from tests.support import changed, documents, write_jsonl

run = bertjax.prepare.run


@pytest.fixture
def old(tmp_path):
    data = (str(write_jsonl(tmp_path / "old.jsonl", documents(6))),)
    tokenizer = TokenizerConfig(vocab_size=60)
    return PrepareConfig(out=str(tmp_path / "a [1]" / "store"), data=data, tokenizer=tokenizer)


@pytest.fixture
def new(old, tmp_path):
    data = (str(write_jsonl(tmp_path / "new.jsonl", documents(9, seed=1))),)
    return changed(old, data=data, overwrite=True)


def documents_in(folder):
    """Of a store whose shards and tokenizer are as its manifest says."""
    store = open_store(folder)
    for shard in store.shards:
        check_shard(store.local_shard(shard), shard)
    assert load_tokenizer(tokenizer_folder(store)).fingerprint == store.tokenizer
    return store.total("documents")


def visible(found):
    return {name: content for name, content in found.items() if "/." not in f"/{name}"}


def test_other_work_is_refused_and_the_same_is_not(old, new, tmp_path):
    first, folder = run(old), files.any_path(old.out)
    before = contents(folder)
    for other in (
        {"data": new.data},
        {"tokenizer": {"vocab_size": 70}},
        {"corpus": {"format": "lines"}},
    ):
        with pytest.raises(UserError, match="--overwrite"):
            run(changed(old, **other))
    (broken := tmp_path / "broken.jsonl").write_text('{"text": "Kalo mi."}\n' * 5000 + "{\n")
    for source in (None, old.out):
        with pytest.raises(UserError, match=r"broken\.jsonl"):
            run(changed(new, data=(str(broken),), tokenizer={"source": source}))
    assert run(old) == run(changed(old, overwrite=True)) == first
    assert contents(folder) == before


def test_a_start_that_built_nothing_is_no_work(old, tmp_path):
    (blank := tmp_path / "blank.txt").write_text(" \n")
    run(changed(old, out=str(tmp_path / "first")))
    config = changed(old, tokenizer={"source": str(tmp_path / "first")})
    with pytest.raises(UserError, match="no text"):
        run(changed(config, data=(str(blank),)))
    assert run(config)["documents"] == 6


def test_a_kill_leaves_one_whole_store_and_the_same_command_ends_as_a_fresh_one(old, new, tmp_path):
    run(old)
    run(changed(new, out=str(tmp_path / "fresh")))
    folder, wanted = files.any_path(old.out), contents(tmp_path / "fresh") | {"notes": b"mine"}
    (folder / "notes").write_text("mine")
    private = [folder / name for name in ("manifest.json", "journal.json", "tokenizer/vocab.txt")]
    private.append(folder / "shards" / "00000" / "tokens.bin")
    for path in private:
        path.chmod(0o600)
    with remains(folder, tmp_path / "kills") as kills:
        run(new)
    assert contents(folder) == wanted
    assert {stat.S_IMODE(path.stat().st_mode) for path in private} == {0o600}
    assert {documents_in(kill) for kill in kills} == {6, 9}
    for kill in kills:
        run(changed(new, out=str(kill)))
        assert visible(contents(kill)) == visible(wanted)


def test_a_store_in_a_bucket_is_replaced_only_if_asked(old, new, bucket):
    folder = files.any_path(f"{bucket}/a [1]")
    run(changed(old, out=str(folder)))
    with pytest.raises(UserError, match="--overwrite"):
        run(changed(new, out=str(folder), overwrite=False))
    assert documents_in(folder) == 6
    run(changed(new, out=str(folder)))
    assert (documents_in(folder), files.names_in(folder / "shards")) == (9, ["00000"])


def test_a_store_s_own_files_are_no_input_to_its_replacement(old, new):
    run(old)
    folder = files.any_path(old.out)
    before, vocabulary = contents(folder), str(folder / "tokenizer" / "vocab.txt")
    for change in (
        {"data": (vocabulary,)},
        {"corpus": {"phrase_lexicon": vocabulary}},
        {"tokenizer": {"source": old.out, "nfc": True}},
    ):
        with pytest.raises(UserError, match="the input"):
            run(changed(new, **change))
    assert contents(folder) == before
    assert run(changed(new, tokenizer={"source": old.out}))["documents"] == 9


def test_a_vocabulary_is_replaced_only_if_asked_and_never_a_store_s(old, tmp_path):
    train, folder = bertjax.prepare.train_tokenizer, tmp_path / "vocabulary"
    config = VocabularyConfig(out=str(folder), data=old.data, tokenizer=old.tokenizer)
    train(config)
    run(old)
    larger, before = (
        changed(config, tokenizer={"vocab_size": 70}, overwrite=True),
        contents(tmp_path),
    )
    for change, message in (
        ({"overwrite": False}, "--overwrite"),
        ({"data": (str(folder / "vocab.txt"),)}, "the input"),
        ({"out": f"{old.out}/tokenizer"}, "belongs to a model or a store"),
    ):
        with pytest.raises(UserError, match=message):
            train(changed(larger, **change))
    assert contents(tmp_path) == before
    train(larger)
    assert load_tokenizer(folder).vocab_size == 70
    (folder / "notes").write_text("mine")
    with pytest.raises(UserError, match="not the tokenizer's: notes"):
        train(larger)
