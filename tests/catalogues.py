"""Small data sets, built by TFDS itself or published on the stand-in for the Hub."""

import contextlib
import io
import json
import socket

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from tests.checkpoints.hub import stand_in_hub


@contextlib.contextmanager
def only_this_machine():
    look_up = socket.getaddrinfo

    def guarded(host, *others, **options):
        if host != "127.0.0.1":
            pytest.fail(f"{host} was asked for")
        return look_up(host, *others, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", guarded)
        yield


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    with stand_in_hub() as server, only_this_machine():
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_ASSETS_CACHE": str(tmp_path / "assets"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        yield server


@pytest.fixture
def data_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    # A new builder would look for its set in Google's bucket, and leave a temporary folder.
    lookup = "tensorflow_datasets.core.DatasetInfo.initialize_from_bucket"
    monkeypatch.setattr(lookup, lambda info: None)
    with only_this_machine():
        yield tmp_path / "tfds"


def parquet(rows, **class_names):
    table = pyarrow.Table.from_pylist(list(rows))
    if class_names:
        features = {k: {"names": names, "_type": "ClassLabel"} for k, names in class_names.items()}
        about = json.dumps({"info": {"features": features}})
        table = table.replace_schema_metadata({"huggingface": about})
    pyarrow.parquet.write_table(table, content := io.BytesIO())
    return content.getvalue()


def card(**configs):
    """card(mrpc={"train": "mrpc/train-*"})"""
    return {
        "configs": [
            {"config_name": name, "data_files": [{"split": s, "path": p} for s, p in paths.items()]}
            for name, paths in configs.items()
        ]
    }


def builder_class(splits, features, config=None, version="1.0.0"):
    import tensorflow_datasets as tfds

    with tfds.core.registered.skip_registration():

        class Toy(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version(version)
            BUILDER_CONFIGS = [tfds.core.BuilderConfig(name=config)] if config else []

            def _info(self):
                described = tfds.features.FeaturesDict(features)
                return tfds.core.DatasetInfo(
                    builder=self, features=described, disable_shuffling=True
                )

            def _split_generators(self, manager):
                return {name: self._generate_examples(rows) for name, rows in splits.items()}

            def _generate_examples(self, rows):
                yield from enumerate(rows)

    return Toy


def build(root, splits, features, form="array_record", shards=1, **naming):
    """Builds tfds:toy, and returns its folder."""
    import tensorflow_datasets as tfds

    made_as = "parquet" if form == "tfrecord" else form
    builder = builder_class(splits, features, **naming)(data_dir=root, file_format=made_as)
    settings = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards)
    with only_this_machine():
        builder.download_and_prepare(download_config=settings)
    folder = root / builder.info.full_name
    if form == "tfrecord":
        _as_tfrecords(folder)
    return folder


def build_texts(root, texts, **options):
    features = {"text": np.str_, "title": np.str_}
    return build(root, {"train": [{"text": t, "title": "T"} for t in texts]}, features, **options)


def _as_tfrecords(folder):
    """TFDS needs TensorFlow to write these, so TensorBoard's writer frames the same records."""
    from tensorboardX.record_writer import RecordWriter

    for path in folder.glob("*.parquet-*"):
        writer = RecordWriter(str(path.with_name(path.name.replace(".parquet-", ".tfrecord-"))))
        for record in pyarrow.parquet.read_table(path)["data"].to_pylist():
            writer.write(record)
        writer.close()
        path.unlink()
    # Early versions of TFDS named neither the format nor the files.
    info = json.loads((folder / "dataset_info.json").read_text())
    del info["fileFormat"]
    for split in info["splits"]:
        del split["filepathTemplate"]
    (folder / "dataset_info.json").write_text(json.dumps(info))
