"""A program that cross-validates until SIGKILL ends it, in the middle of the second fold."""

import os
import pickle
import signal
import sys

from bertjax import finetune
from bertjax.checkpoints.saving import Saver


def die_before_the_second_save(saver, step, *rest, save=Saver.save):
    if "fold-2" in FOLDERS[-1] and step > 4:
        saver.wait()
        os.kill(os.getpid(), signal.SIGKILL)
    save(saver, step, *rest)


FOLDERS = [""]

if __name__ == "__main__":
    Saver.save = die_before_the_second_save
    config = pickle.load(sys.stdin.buffer)
    finetune.run(config, callbacks=lambda progress: FOLDERS.append(str(progress.out)))
