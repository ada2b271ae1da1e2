"""Runs on devices whose memory limit is made up."""

import jax
import pytest

from bertjax import UserError, finetune, pretrain
from bertjax.checkpoints.records import write_kernels
from bertjax.kernels import compiler, heap
from bertjax.pretrain.resolving import default_task
from bertjax.sharding.mesh import make_mesh
from bertjax.tasks.pretraining import Windows
from bertjax.training import memory, programs, state
from tests import several_hosts
from tests.support import batches_of, changed, read_metrics, small_config
from tests.tiny_models import tuning_config

pytestmark = pytest.mark.usefixtures("quick_compiles")

GIB = 2**30


def test_a_run_that_would_not_fit_accumulates_and_has_the_same_losses(
    prepared, tmp_path, monkeypatch, caplog
):
    config = small_config(
        data=prepared[0].stores[0].folder,
        steps=4,
        batch_size=32,
        model={"layers": 1},
        evaluation={"examples": 32},
    )
    needs, measure = [], compiler.memory_of
    monkeypatch.setattr(compiler, "memory_of", lambda p: needs.append(measure(p)) or needs[-1])
    monkeypatch.setattr(compiler, "memory_limit", lambda device: GIB)
    pretrain.run(changed(config, out=str(tmp_path / "roomy")))
    assert "Raised" not in caplog.text

    limit = needs[0].held + needs[0].scratch * 9 // 10
    monkeypatch.setattr(compiler, "memory_limit", lambda device: limit)
    pretrain.run(changed(config, out=str(tmp_path / "tight")))
    assert sum(needs[-1]) < limit
    assert "Raised compute.accumulation from 1 to " in caplog.text
    compiled = [line for line in caplog.messages if line.startswith("Compiled the evaluation")]
    assert [line.count(" x ") for line in compiled] == [1, 2]
    roomy, tight = (read_metrics(tmp_path / name) for name in ("roomy", "tight"))
    assert "compile_seconds" in tight[0] and "eval_loss" in tight[-1]
    for ours, expected in zip(tight, roomy, strict=True):
        for name in {"loss", "gradient_norm", "tokens", "eval_loss"} & expected.keys():
            assert ours[name] == pytest.approx(expected[name], rel=1e-5)


def test_a_programs_memory_is_read_once_and_not_at_each_step(prepared, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(programs, "memory_of", lambda p: asked.append(p) or compiler.Memory(0, 0))
    config = small_config(data=prepared[0].stores[0].folder, steps=3, model={"layers": 1})
    pretrain.run(changed(config, out=str(tmp_path), compute={"pack": False}))
    assert len(asked) == len(set(asked)) > 0


@pytest.mark.exhaustive
def test_a_cpu_that_is_short_of_memory_accumulates_and_resumes_alike(
    prepared, tmp_path, monkeypatch, caplog
):
    config = small_config(data=prepared[0].stores[0].folder, steps=2, model={"layers": 1})
    config = changed(config, compute={"pack": False}, evaluation={"examples": 4})

    def run(name, free, **changes):
        monkeypatch.setattr(heap, "free_memory", lambda: memory.CPU_RESERVE + free)
        return pretrain.run(changed(config, out=str(tmp_path / name), **changes))

    def a_gib_a_row(compiled, state, batch):
        return memory.Need(0, batch.tokens.shape[1] * GIB, True), None

    monkeypatch.setattr(memory, "measure", a_gib_a_row)
    with pytest.raises(UserError, match="does not fit the machine's free memory"):
        run("none", GIB // 2)
    tight = config.batch_size * GIB * 3 // 4
    run("paused", tight, stop_at=1)
    assert "Raised compute.accumulation from 1 to 2" in caplog.text
    resumed, whole = run("paused", 1000 * GIB), run("whole", tight)
    assert "Keeping compute.accumulation at 2" in caplog.text
    assert [resumed[k] for k in ("loss", "gradient_norm")] == [
        whole["loss"],
        whole["gradient_norm"],
    ]


# On host 1 alone, the first step that is compiled seems to need twice the limit.
CRAMPED_HOST = """
import sys
from bertjax.kernels import compiler
if "--hosts.index=1" in sys.argv[1]:
    first, measure = [compiler.Memory(0, 2**31)], compiler.memory_of
    compiler.memory_limit = lambda device: 2**30
    compiler.memory_of = lambda program: first.pop() if first else measure(program)
"""


@pytest.mark.exhaustive
def test_two_hosts_fine_tune_alike_when_one_lacks_room(tiny_model, tmp_path, monkeypatch):
    short = {"steps": 3, "batch_size": 16, "log": {"every": 1}, "evaluation": {"every": 3}}
    config = tuning_config(tiny_model("gpt2"), "choice", tmp_path, **short)
    finetune.run(config)
    shared = changed(config, out=str(tmp_path / "shared"), mesh="data=2")
    monkeypatch.setattr(several_hosts, "SCRIPT", CRAMPED_HOST + several_hosts.SCRIPT)
    command = several_hosts.command_of("finetune", shared)
    with several_hosts.Job(tmp_path, 2, lambda index: [command]) as job:
        assert job.statuses() == [0, 0], job.logged(0)
    assert "Raised compute.accumulation" in job.logged(0)
    alone, together = ([e["loss"] for e in read_metrics(tmp_path / n)] for n in ("run", "shared"))
    assert together == pytest.approx(alone, rel=1e-5)


class Refusing:
    """A compiler that wants a GiB for each row, and refuses as a TPU's does."""

    def __init__(self, limit, quotes=True):
        self.limit, self.quotes, self.tried = limit, quotes, []
        self.put, self.forget = lambda batch: batch, lambda: None

    def training_program(self, state, batch):
        self.tried.append(rows := batch.tokens.shape[1])
        if rows * GIB > self.limit:
            amount = f" for HLO temporaries ({rows}.00G)" * self.quotes
            raise jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: Ran out of memory{amount}.")
        return rows


@pytest.fixture
def fit(monkeypatch, prepared):
    def fit(programs, batches=None):
        monkeypatch.setattr(compiler, "memory_of", lambda rows: compiler.Memory(0, rows * GIB))
        monkeypatch.setattr(compiler, "memory_limit", lambda device: programs.limit)
        batches = batches or batches_of(Windows(prepared[0], 8, False), 24, 8, pack=False)
        return memory.fit_to_memory(programs, {}, batches, make_mesh("data=1")).layout.accumulation

    return fit


@pytest.mark.parametrize(("quotes", "tried"), [(True, [24, 3]), (False, [24, 12, 6, 3])])
def test_a_refusal_by_the_compiler_raises_the_accumulation(fit, quotes, tried):
    programs = Refusing(4 * GIB, quotes)
    assert (fit(programs), programs.tried, programs.accumulation) == (8, tried, 8)


def test_the_smallest_step_needs_no_headroom_and_otherwise_is_an_error(fit):
    assert fit(Refusing(GIB)) == 24
    with pytest.raises(UserError, match=r"does not fit.*1\.00 GiB of a device's 0\.50.*fsdp"):
        fit(Refusing(GIB // 2))


def test_room_is_left_for_the_next_shape_bucket(fit, prepared, tmp_path):
    config = small_config(objective={"short_share": 0.9})
    task = default_task(config)
    batches = batches_of(task.examples(*prepared, 32, tmp_path, config.model), 64, 32)
    rows = batches.shapes[-1].rows
    assert fit(Refusing(int(rows * 1.1 * GIB)), batches) > 1
    assert fit(Refusing(int(rows * 1.25 * GIB)), batches) == 1


def test_every_host_follows_the_one_with_least_room(fit, monkeypatch):
    monkeypatch.setattr(state, "gather", lambda limit: [limit, 13 * GIB])
    assert fit(Refusing(80 * GIB)) == 2
    monkeypatch.setattr(memory, "gather", lambda need: [need, [0, 3 * need.scratch, True]])
    assert fit(Refusing(80 * GIB)) == 8


def test_a_cpu_goes_by_its_free_memory_and_a_run_keeps_what_it_raised(
    prepared, tmp_path, monkeypatch
):
    monkeypatch.setattr(compiler, "memory_of", lambda rows: compiler.Memory(0, rows * GIB))
    batches, mesh = (
        batches_of(Windows(prepared[0], 8, False), 24, 8, pack=False),
        make_mesh("data=1"),
    )
    write_kernels(tmp_path, 8, {}, {})

    def accumulation(free):
        monkeypatch.setattr(heap, "free_memory", lambda: free)
        fitted = memory.fit_to_memory(Refusing(100 * GIB), {}, batches, mesh, tmp_path)
        return fitted.layout.accumulation

    assert [accumulation(size * GIB) for size in (80, 14, 80, 4)] == [1, 2, 2, 8]
    with pytest.raises(UserError, match="does not fit the machine's free memory"):
        accumulation(0)


def test_a_state_that_cannot_fit_is_told_to_use_fsdp(monkeypatch):
    config = small_config(model={"vocab_size": 150})
    task = default_task(config)
    like = state.state_shapes(config, task, make_mesh("data=1"))
    size = 12 * sum(x.size for x in jax.tree.leaves(like.params))
    monkeypatch.setattr(compiler, "memory_limit", lambda device: size - 1)
    with pytest.raises(UserError, match="--mesh fsdp"):
        state.initial_state(config, task, like)
