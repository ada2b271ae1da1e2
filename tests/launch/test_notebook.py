"""What the notebook's first cell installs on each of Colab's runtimes."""

import importlib.util
import json
import shutil
import subprocess
from importlib import metadata
from types import SimpleNamespace

import pytest

from tests.launch.sandbox import ROOT

PLUGINS = ["jax-cuda12-pjrt", "jax-cuda12-plugin"]
GIT = "git+file:///bertjax"


@pytest.mark.parametrize(
    ("gpu", "installed", "source", "wanted"),
    [
        (True, [*PLUGINS, "nvidia_cudnn_cu12"], GIT, f"bertjax[cuda] @ {GIT}"),
        (True, [*PLUGINS, "nvidia_cudnn_cu13"], "a.whl", "a.whl[cuda13]"),
        (False, ["libtpu"], GIT, f"bertjax[tpu] @ {GIT}"),
        (False, PLUGINS, "a.whl", "a.whl"),
    ],
)
def test_no_old_plug_in_is_left_beside_a_new_jax(monkeypatch, gpu, installed, source, wanted):
    cell = json.loads((ROOT / "docs/colab.ipynb").read_text())["cells"][1]
    calls, done = [], SimpleNamespace(returncode=0)
    with monkeypatch.context() as patch:
        patch.setattr(importlib.util, "find_spec", lambda _: None)
        patch.setattr(shutil, "which", lambda _: gpu)
        patch.setattr(subprocess, "run", lambda command, **_: calls.append(command) or done)
        found = [SimpleNamespace(name=name) for name in installed]
        patch.setattr(metadata, "distributions", lambda: found)
        exec("".join(cell["source"]).replace('source = ""', f"source = {source!r}"), {})
    assert calls[-1][-2:] == ["install", wanted]
    removed = [name for call in calls if "uninstall" in call for name in call[-2:]]
    assert removed == [name for name in installed if name in PLUGINS]
