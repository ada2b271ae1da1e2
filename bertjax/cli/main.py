"""Picks the command, and turns errors into messages and exit statuses."""

import io
import signal
import sys
from collections.abc import Callable, Sequence

from bertjax import __version__
from bertjax.cli import inference, tools, training
from bertjax.cli.flags import Results, bind_text
from bertjax.cli.training import evaluate, finetune, predict
from bertjax.errors import (
    HOST_LOST,
    DivergedError,
    HostLostError,
    Stopped,
    UserError,
    disk_fault,
    suggestion,
)
from bertjax.io import files
from bertjax.terminal import console, discard, show_log

# Each parses its flags before it imports its work, so that --help is quick.
COMMANDS: dict[str, Callable[[list[str], bool], Results]] = {
    "check": tools.check,
    "pretrain": training.pretrain,
    "finetune": finetune,
    "evaluate": evaluate,
    "predict": predict,
    "generate": inference.generate,
    "fill-mask": inference.fill_mask,
    "score": inference.score,
    "embed": inference.embed,
    "tokenize": inference.tokenize,
    "export": inference.export,
    "prepare": training.prepare,
    "train-tokenizer": training.train_tokenizer,
    "reproduce": tools.reproduce,
    "probe": tools.probe,
    "plan": tools.plan,
    "bench": training.bench,
}


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For a terminal that lacks Unicode.
    try:
        _run(list(sys.argv[1:] if arguments is None else arguments))
    except UserError as error:
        return _fail(f"Error: {error}", 2)
    except DivergedError as error:
        return _fail(f"Error: {error}", 3)
    except HostLostError as error:
        return _fail(f"Error: {error}", HOST_LOST)
    except Stopped as stop:
        return _fail(str(stop), 128 + stop.signal)
    except KeyboardInterrupt:
        return _fail("\nInterrupted.", 128 + signal.SIGINT)
    except BrokenPipeError:
        discard(sys.stdout)
        return 141
    except MemoryError:
        return _fail("Error: This machine's memory is full. Give less data, or a smaller batch.", 1)
    except Exception as error:
        if not (fault := disk_fault(error)) and not isinstance(error, OSError):
            raise
        where = f"{name}: " if fault and (name := getattr(error, "filename", None)) else ""
        return _fail(f"Error: {where}{fault or error}", 2 if fault else 1)
    return 0


def _run(arguments: list[str]) -> None:
    name, *flags = arguments or ["--help"]
    if name == "--version":
        print(__version__)
    elif name in ("--help", "-h"):
        lines = [f"  {key:17}{command.__doc__}" for key, command in COMMANDS.items()]
        print("usage: bertjax COMMAND [--help] [--json] ...\n", *lines, sep="\n")
    elif name not in COMMANDS:
        raise UserError(f"There is no command {name}. {suggestion(name, COMMANDS)}")
    else:
        show_log()
        flags = bind_text(flags)
        as_json = "--json" in flags
        for result, text in COMMANDS[name]([flag for flag in flags if flag != "--json"], as_json):
            if not console.quiet:  # Of several hosts, only the first prints.
                print(files.to_json(result) if as_json else text, flush=True)


def _fail(message: str, status: int) -> int:
    try:
        print(message, file=sys.stderr)
    except BrokenPipeError:
        discard(sys.stderr)
    return status
