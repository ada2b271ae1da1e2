"""The check of one fast kernel against the reference."""

import jax

from bertjax.check.outcomes import REINSTALL, Outcome
from bertjax.kernels.candidates import Candidate
from bertjax.kernels.choice import survey

REMEDY = (
    "--compute.kernels auto leaves out a kernel that fails its trial, and --compute.kernels "
    f"reference avoids them all. To mend it, {REINSTALL}."
)


def check_kernel(candidate: Candidate) -> Outcome:
    [(_, status, reason)] = survey(jax.local_devices()[0], [candidate])
    sentence = f"{reason[:1].upper()}{reason[1:].removesuffix('.')}."
    return Outcome(status, sentence, REMEDY if status == "failed" else None)
