import hashlib

import huggingface_hub
import pytest

import bertjax
from bertjax.config import CorpusConfig, PrepareConfig, TokenizerConfig
from bertjax.errors import UserError
from bertjax.io.sources import content_hash, find_sources
from bertjax.prepare.formats import find_format
from tests import catalogues
from tests.catalogues import card, parquet
from tests.checkpoints.hub import publish
from tests.io.test_tfds import texts_of

hub = catalogues.hub

CONVERTED = "refs/convert/parquet"


def named(*paths):
    """Each file's one text is its path."""
    return {path: parquet([{"id": "1", "text": path}]) for path in paths}


@pytest.fixture
def wiki(hub):
    files = named("en/train-1.parquet", "en/train-0.parquet", "en/test.parquet", "de/a/b.parquet")
    files |= {"de/README.md": b"About", "wiki.py": b"raise SystemExit"}
    configs = card(en={"train": "en/train-*", "test": ["en/test.parquet"]}, de={"train": "de/**"})
    return files, publish(hub, "me/wiki", files, configs)


def test_a_file_is_fetched_only_when_it_is_read(hub, wiki):
    sources = find_sources(["hf:me/wiki/en"])
    contents = [wiki[0][f"en/train-{n}.parquet"] for n in (0, 1)]
    assert [source.size for source in sources] == list(map(len, contents))
    assert list(map(content_hash, sources)) == [hashlib.sha256(c).hexdigest() for c in contents]
    assert find_format(sources[0], CorpusConfig()).format == "parquet" and not hub.downloads
    assert texts_of("hf:me/wiki/en#train[1shard:]") == hub.downloads == ["en/train-1.parquet"]


def test_a_part_fetches_only_its_share(hub, wiki, prepared, tmp_path):
    prepared[1].save(tmp_path / "tokenizer")
    tokenizer = TokenizerConfig(source=str(tmp_path / "tokenizer"))
    settings = {"out": str(tmp_path / "store"), "tokenizer": tokenizer, "parts": 2, "part": 1}
    bertjax.prepare.run(PrepareConfig(data=("hf:me/wiki/en",), **settings))
    assert hub.downloads == ["en/train-1.parquet"]


def test_the_card_says_which_files_are_a_split(wiki):
    assert texts_of("hf:me/wiki/de") == ["de/a/b.parquet"]
    assert texts_of("hf:me/wiki/en#test+train[:1shard]") == [
        "en/test.parquet",
        "en/train-0.parquet",
    ]


def test_a_revision_keeps_its_files(hub, wiki):
    publish(hub, "me/wiki", named("new.parquet"), card(de={"train": "*.parquet"}))
    assert texts_of("hf:me/wiki") == ["new.parquet"]
    assert texts_of(f"hf:me/wiki/de:{wiki[1]}") == ["de/a/b.parquet"]


def test_short_forms_of_the_card_and_no_card(hub):
    files = named("x/a.parquet", "data/train-00000-of-00001-9f.parquet")
    configs = [
        {"config_name": "other", "data_files": "none"},
        {"config_name": "usual", "data_dir": "x", "data_files": "*.parquet", "default": True},
    ]
    publish(hub, "me/short", files, {"configs": configs})
    publish(hub, "me/bare", files)
    assert texts_of("hf:me/short", "hf:me/bare") == list(files)


@pytest.mark.parametrize("configs", [None, card(en={"train": "*.csv"}, de={"train": "de.csv"})])
def test_other_formats_are_read_as_the_hub_converted_them(hub, configs):
    commit = publish(hub, "me/old", {"old.py": b"raise SystemExit", "de.csv": b"text"}, configs)
    parts = ["en/train-part0/0000.parquet", "en/train-part1/0000.parquet"]
    publish(hub, "me/old", named(*parts, "de/partial-train/0000.parquet"), revision=CONVERTED)
    assert texts_of("hf:me/old/en") == texts_of(f"hf:me/old/en:{CONVERTED}") == parts
    with pytest.raises(UserError, match=r"#partial-train\. .* only the start"):
        texts_of("hf:me/old/de")
    with pytest.raises(UserError, match="none for this revision"):
        texts_of(f"hf:me/old/en:{commit}")
    assert hub.downloads == parts


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("hf:me/wiki", "Name a config, as in hf:me/wiki/en. There are: en, de"),
        ("hf:me/wiki/enn", "Did you mean en"),
        ("hf:me/wiki/en#dev", "no split dev. Choose from: test, train"),
        ("hf:me/wiki/en#train[:10%]", "Slice a corpus by its files"),
        ("hf:me/wiki/en:v9", "did not give"),
        ("hf:me/none", "did not give"),
        ("hf:wiki", "OWNER/NAME"),
    ],
)
def test_a_wrong_name_is_explained(hub, wiki, entry, message):
    with pytest.raises(UserError, match=message):
        find_sources([entry])
    assert not hub.downloads


@pytest.mark.parametrize("how", ["told", "unreachable"])
def test_what_was_fetched_is_read_offline(hub, wiki, monkeypatch, how):
    sources, texts = find_sources(["hf:me/wiki/en"]), texts_of("hf:me/wiki/en")
    if how == "told":
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(UserError, match=r"Cannot fetch .*en/test\.parquet"):
            texts_of("hf:me/wiki/en#test")
    else:
        hub.shutdown()
        hub.server_close()
    assert (find_sources(["hf:me/wiki/en"]), texts_of("hf:me/wiki/en")) == (sources, texts)
    with pytest.raises(UserError, match="did not give"):
        find_sources(["hf:me/wiki/de"])
