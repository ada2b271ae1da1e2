"""The batch script, run by stand-ins for Slurm's commands."""

import pytest

from tests.launch.sandbox import AWKWARD, TOKENS

SLURM = ("slurm.sh", "base", "--nodes=2", "--gpus-per-node=8", "--hours=24", "--max-restarts=1")


@pytest.fixture
def slurm(sandbox):
    sandbox.environment |= {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "4"}
    sandbox.recorder("bin/sbatch", "cat >submitted; exec bash submitted")
    sandbox.recorder("bin/srun", 'while [[ $1 == --* ]]; do shift; done; exec "$@"')
    return sandbox


def test_arguments_and_tokens_arrive_and_the_script_holds_no_token(slurm):
    words = (*SLURM, "--pass", "--partition=gpu")
    script = slurm.run(*words, "--dry-run", "--", *AWKWARD).out()
    assert not slurm.calls("sbatch") and not slurm.calls("python")
    directives = [line[8:] for line in script.splitlines() if line.startswith("#SBATCH ")]
    assert {"--ntasks-per-node=8", "--signal=TERM@300", "--requeue"} <= set(directives)
    assert "--nodes=9" not in directives and "\r" not in script

    slurm.run(*words, "--", *AWKWARD)
    assert script.startswith((slurm.folder / "submitted").read_text())
    assert slurm.calls("sbatch") == ["--partition=gpu"]
    assert slurm.seen() == [*TOKENS.values(), *AWKWARD]
    slurm.assert_nothing_leaked()


@pytest.mark.parametrize(
    ("plan", "state", "requeued"),
    [
        ([2], "RUNNING", False),
        ([3], "RUNNING", False),
        ([4, 0], "RUNNING", False),
        ([4, 1], "RUNNING", False),
        ([143], "RUNNING", True),
        ([143], "COMPLETING", False),
    ],
)
def test_what_follows_each_exit_status(slurm, plan, state, requeued):
    slurm.plan(plan)
    slurm.program("bin/squeue", f"echo {state}")
    slurm.run(*SLURM, "--", "pretrain", status=plan[-1])
    assert len(slurm.calls("srun")) == len(plan)
    assert slurm.calls("scontrol") == ["requeue 7"] * requeued
