"""Faulty attention kernels. A trial's process imports them from here."""

import os
import time

import jax

from bertjax.kernels import attention
from bertjax.kernels.candidates import Candidate, no_obstacle


def wrong_gradient(device, workload, spread):
    """Its outputs are right, and so are the gradients of the queries and values."""

    def attend(qkv, *rest):
        return attention.reference(qkv.at[:, :, 1].set(jax.lax.stop_gradient(qkv[:, :, 1])), *rest)

    return attend


def crashing(device, workload, spread):
    os.abort()


def hanging(device, workload, spread):
    time.sleep(600)


WRONG, CRASHING, HANGING = (
    Candidate("attention", build.__name__, "cpu", build, no_obstacle)
    for build in (wrong_gradient, crashing, hanging)
)
