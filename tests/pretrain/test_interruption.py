"""Real processes, stopped and killed, against one that nothing disturbed."""

import random
import signal
import time

import pytest

from bertjax.checkpoints.steps import saved_steps
from tests.support import (
    as_flags,
    assert_trees_close,
    read_metrics,
    small_config,
    start_bertjax,
    state_at,
)

STEPS = 180
TRAINING = ["step", "tokens", "mlm_loss", "nsp_loss", "gradient_norm", "learning_rate"]


class Run:
    """Dropout, prefetching, vocabulary training and several epochs are all in it."""

    def __init__(self, folder, text, cache):
        self.folder, self._cache = folder, cache
        settings = {"checkpoint": {"every": 10, "keep": 2}, "evaluation": {"every": 50}}
        self._config = small_config(
            out=folder, data=text, steps=STEPS, model={"layers": 1}, **settings
        )

    def start(self, *flags):
        arguments = as_flags(self._config)
        if flags:
            arguments[arguments.index("--stop_at") + 1] = flags[0]
        self.process = start_bertjax(["pretrain", *arguments], self._cache)
        return self.process

    def wait_until(self, condition):
        deadline = time.monotonic() + 200
        while not condition():
            assert self.process.poll() is None, self.stderr()
            assert time.monotonic() < deadline
            time.sleep(0.001)

    def stderr(self):
        return (self._cache.parent / "stderr.txt").read_text()

    def saved(self):
        return max(saved_steps(self.folder), default=0)

    def saving(self):
        return any((self.folder / "checkpoints").glob("*tmp*"))

    def finish(self):
        assert self.start().wait(200) == 0, self.stderr()
        entries = read_metrics(self.folder)
        # A pause adds an evaluation, so only the last one is in every run.
        return [{k: entry[k] for k in TRAINING} for entry in entries], entries[-1]["eval_loss"]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("processes") / "cache"


@pytest.fixture(scope="module")
def undisturbed(text, cache):
    run = Run(cache.parent / "undisturbed", text, cache)
    return run.finish(), state_at(run.folder, STEPS)


@pytest.fixture
def run(text, cache, tmp_path):
    run = Run(tmp_path / "run", text, cache)
    yield run
    run.process.kill()


def test_pauses_and_signals_save_and_change_nothing(run, undisturbed):
    assert run.start("7").wait(200) == 0, run.stderr()
    assert saved_steps(run.folder) == [7]
    for number in (signal.SIGTERM, signal.SIGINT):
        before = run.saved()
        run.start()
        run.wait_until(lambda before=before: run.saved() > before)
        run.process.send_signal(number)
        assert run.process.wait(200) == 128 + number
        assert f"Saved step {run.saved()}." in run.stderr()
        assert read_metrics(run.folder)[-1]["step"] == run.saved() < STEPS
    assert run.finish() == undisturbed[0]
    assert_trees_close(state_at(run.folder, STEPS), undisturbed[1], 0)


def test_sigkill_at_any_moment_changes_nothing(run, undisturbed, pytestconfig):
    chance, half_saves = random.Random(0), 0

    def kill(condition, longest_delay):
        run.start()
        run.wait_until(condition)
        time.sleep(chance.uniform(0, longest_delay))
        run.process.kill()
        assert run.process.wait() == -signal.SIGKILL

    kill(run.folder.exists, 0.05)
    for mid_save in (True, False, True, False):
        before = run.saved()
        if mid_save:
            kill(lambda before=before: run.saved() > before and run.saving(), 0.01)
        else:
            kill(lambda before=before: run.saved() > before, 0.2)
        half_saves += run.saving()
        if half_saves and not mid_save and not pytestconfig.getoption("--exhaustive"):
            break
    assert half_saves
    assert run.finish() == undisturbed[0]
    assert_trees_close(state_at(run.folder, STEPS), undisturbed[1], 0)
