"""The defaults, presets and recipes behind records of version 1. They never change.

Such a record has each setting's value, but does not say which of them its command gave.
"""

from typing import Any

Settings = dict[str, Any]
"""By dotted name. The default of a setting that is not listed is None."""

# fmt: off
_TRAINING: Settings = {
    "out": "", "seed": 0, "mesh": "", "deterministic": False, "profile": False,
    "compute.accumulation": 1, "compute.remat": False, "compute.pack": True,
    "compute.attention": "auto", "compute.dtype": "auto", "compute.steps_per_call": 1,
    "checkpoint.minutes": 15.0, "log.every": 10, "hosts.timeout_seconds": 100,
}
PRETRAIN = _TRAINING | {
    "steps": 1000000, "skip": [], "batch_size": 256, "model.layers": 12, "model.hidden": 768,
    "model.heads": 12, "model.max_positions": 512, "model.token_types": 2,
    "model.direction": "both", "model.norm": "post", "model.embedding_norm": True,
    "model.norm_epsilon": 1e-12, "model.activation": "gelu", "model.dropout": 0.1,
    "model.attention_dropout": 0.1, "model.init": "truncated-normal", "model.init_std": 0.02,
    "model.scale_residual_init": False, "model.position_init": "random",
    "optimizer.kind": "bert-adam", "optimizer.learning_rate": 0.0001, "optimizer.schedule": "bert",
    "optimizer.warmup_steps": 10000, "optimizer.final_ratio": 0.0, "optimizer.beta1": 0.9,
    "optimizer.beta2": 0.999, "optimizer.epsilon": 1e-06, "optimizer.weight_decay": 0.01,
    "optimizer.clip_norm": 1.0, "evaluation.every": 1000, "evaluation.examples": 2048,
    "checkpoint.keep": 3, "data": [], "data_weights": [], "eval_data": [], "holdout": 0.02,
    "tokenizer.kind": "wordpiece", "tokenizer.vocab_size": 30522,
    "tokenizer.sample_megabytes": 16.0, "corpus.format": "auto", "objective.kind": "mlm",
    "objective.length": 128, "objective.final_share": 0.1, "objective.nsp": True,
    "objective.mask_rate": 0.15, "objective.random_share": 0.1, "objective.keep_share": 0.1,
    "objective.whole_word": False, "objective.stages": [], "objective.stage_shares": [],
    "objective.span_share": 0.5, "objective.short_share": 0.1,
}
FINETUNE = _TRAINING | {
    "model": "", "task": "", "text_column": [], "label_column": [], "choice_column": [],
    "holdout": 0.1, "from_scratch": False, "freeze_encoder": False, "dropout": 0.1,
    "attention_dropout": 0.1, "class_weights": [], "head.kind": "linear", "head.layers": [-1],
    "head.combine": "concat", "head.dropout": 0.1, "head.lstm_layers": 2, "sweep.paper": False,
    "sweep.learning_rates": [], "sweep.batch_sizes": [], "sweep.epochs": [], "sweep.seeds": [],
    "sweep.keep": "best", "checkpoint.keep": 1,
}
PROBE: Settings = {
    "model": "", "mesh": "", "dtype": "auto", "tasks": [], "out": "", "holdout": 0.2,
    "unscored": [], "width": 256, "dropout": 0.1, "epochs": 3.0, "batch_size": 256,
    "learning_rate": 0.005, "seed": 0,
}

_BERT_BASE = PRETRAIN | {
    "evaluation.every": 5000, "checkpoint.milestone": 100000, "log.every": 100,
    "objective.final_length": 512,
}
_BERT_TINY = PRETRAIN | {
    "steps": 12000, "batch_size": 32, "model.layers": 2, "model.hidden": 128, "model.heads": 4,
    "model.max_positions": 64, "model.dropout": 0.0, "model.attention_dropout": 0.0,
    "model.init_std": 0.06, "model.position_init": "sinusoid", "optimizer.kind": "adamw",
    "optimizer.learning_rate": 0.002, "optimizer.schedule": "linear", "optimizer.warmup_steps": 200,
    "optimizer.beta2": 0.98, "evaluation.examples": 4096, "checkpoint.minutes": 2.0,
    "tokenizer.vocab_size": 4096, "objective.length": 32, "objective.final_length": 64,
    "objective.final_share": 0.2, "objective.mask_rate": 0.25,
}
_GPT2 = PRETRAIN | {
    "steps": 100000, "batch_size": 512, "model.max_positions": 1024, "model.token_types": 0,
    "model.direction": "left", "model.norm": "pre", "model.embedding_norm": False,
    "model.norm_epsilon": 1e-05, "model.activation": "gelu-tanh", "model.init": "normal",
    "model.scale_residual_init": True, "optimizer.kind": "adamw", "optimizer.learning_rate": 0.0006,
    "optimizer.schedule": "cosine", "optimizer.warmup_steps": 2000, "optimizer.final_ratio": 0.1,
    "optimizer.beta2": 0.95, "optimizer.epsilon": 1e-08, "optimizer.weight_decay": 0.1,
    "checkpoint.milestone": 20000, "tokenizer.source": "openai-community/gpt2",
    "tokenizer.kind": "byte-bpe", "tokenizer.vocab_size": 50257, "objective.kind": "causal",
    "objective.length": 1024,
}
PRESETS = {
    "": PRETRAIN,
    "bert-base": _BERT_BASE,
    "bert-large": _BERT_BASE | {
        "model.layers": 24, "model.hidden": 1024, "model.heads": 16,
    },
    "bert-mlm": PRETRAIN | {
        "steps": 60000, "batch_size": 4096, "model.attention_dropout": 0.0,
        "optimizer.kind": "adamw", "optimizer.learning_rate": 0.0005,
        "optimizer.schedule": "linear", "optimizer.warmup_steps": 3600, "optimizer.beta2": 0.98,
        "evaluation.examples": 8192, "checkpoint.milestone": 10000, "objective.final_length": 512,
        "objective.final_share": 0.05, "objective.nsp": False, "objective.mask_rate": 0.3,
        "objective.short_share": 0.0,
    },
    "bert-tiny": _BERT_TINY,
    "gpt": PRETRAIN | {
        "steps": 3000000, "batch_size": 64, "model.token_types": 0, "model.direction": "left",
        "model.embedding_norm": False, "model.norm_epsilon": 1e-05, "model.activation": "gelu-tanh",
        "model.init": "normal", "optimizer.kind": "adamw", "optimizer.learning_rate": 0.00025,
        "optimizer.schedule": "cosine", "optimizer.warmup_steps": 2000, "optimizer.epsilon": 1e-08,
        "evaluation.every": 5000, "checkpoint.milestone": 500000, "log.every": 100,
        "tokenizer.kind": "word-bpe", "tokenizer.vocab_size": 40478, "tokenizer.lowercase": True,
        "objective.kind": "causal", "objective.length": 512,
    },
    "gpt2": _GPT2,
    "gpt2-fineweb": _GPT2 | {
        "steps": 18865, "model.dropout": 0.0, "model.attention_dropout": 0.0,
        "optimizer.warmup_steps": 700, "optimizer.final_ratio": 0.0, "evaluation.every": 250,
        "evaluation.examples": 10240, "checkpoint.milestone": 5000,
    },
    "gpt2-large": _GPT2 | {
        "model.layers": 36, "model.hidden": 1280, "model.heads": 20,
        "optimizer.learning_rate": 0.00025,
    },
    "gpt2-medium": _GPT2 | {
        "model.layers": 24, "model.hidden": 1024, "model.heads": 16,
        "optimizer.learning_rate": 0.0003,
    },
    "gpt2-tiny": _GPT2 | {
        "steps": 6000, "batch_size": 16, "model.layers": 2, "model.hidden": 128, "model.heads": 4,
        "model.max_positions": 64, "model.dropout": 0.0, "model.attention_dropout": 0.0,
        "optimizer.learning_rate": 0.003, "optimizer.warmup_steps": 200,
        "optimizer.final_ratio": 0.02, "evaluation.examples": 1024, "checkpoint.minutes": 2.0,
        "checkpoint.milestone": None, "tokenizer.source": None, "tokenizer.vocab_size": 4096,
        "objective.length": 64,
    },
    "gpt2-xl": _GPT2 | {
        "model.layers": 48, "model.hidden": 1600, "model.heads": 25,
        "optimizer.learning_rate": 0.0002,
    },
    "quickstart": _BERT_TINY | {
        "steps": 4000, "evaluation.every": 500, "evaluation.examples": 1024,
        "data": ["builtin:python-docs"], "holdout": 0.05, "tokenizer.vocab_size": 2048,
        "objective.final_length": None,
    },
}
# fmt: on

# Epochs, batch size, learning rate and length, for each task that had them.
_RECIPES = {
    "classify multilabel regress": (3, 32, 3e-5, 128),
    "tag conllu atis atis-intent snips snips-intent": (3, 32, 5e-5, 128),
    "span": (2, 12, 3e-5, 384),
    "choice swag codah storycloze": (3, 16, 2e-5, 128),
    "lm": (3, 8, 5e-5, 512),
    "cola sst2 mrpc stsb qqp mnli qnli rte wnli sst5 snli scitail pawsx lcqmc": (3, 32, 2e-5, 128),
    "squad xquad": (3, 32, 5e-5, 384),
    "squad2": (2, 48, 5e-5, 384),
    "race": (3, 16, 2e-5, 512),
    "conll2003": (3, 32, 5e-5, 512),
    "xnli": (2, 32, 5e-5, 128),
    "chnsenticorp": (3, 32, 2e-5, 256),
    "dbqa": (3, 32, 2e-5, 512),
    "msra": (3, 32, 5e-5, 256),
}


def recipe(config: Settings, model: Settings, task: Settings) -> Settings:
    """The values that its recipe offered to a fine-tuning run, from the parts of its record."""
    name, frozen = config.get("task"), config.get("freeze_encoder")
    if not (found := [values for names, values in _RECIPES.items() if name in names.split()]):
        return {}
    epochs, batch_size, rate, length = found[0]
    if gpt := bool(task["markers"]) and model["direction"] != "both":
        epochs, batch_size, rate = 3, 32, 6.25e-5
    adamw = gpt or name == "lm"
    return {
        "epochs": None if config.get("steps") else epochs,
        "batch_size": batch_size,
        "length": min(length, model["max_positions"]),
        "stride": 128 if task["kind"] == "span" and task["length"] >= length else None,
        "document_context": name == "conll2003",
        "lm_weight": 0.5 if gpt and not frozen else 0.0,
        "both_orders": gpt and name in ("mrpc", "stsb", "qqp", "pawsx", "lcqmc"),
        "optimizer.kind": "adamw" if adamw else "bert-adam",
        "optimizer.learning_rate": 1e-3 if frozen else rate,
        "optimizer.schedule": "bert",
        "optimizer.warmup_share": 0.002 if gpt else 0.1,
        "optimizer.final_ratio": 0.0,
        "optimizer.beta1": 0.9,
        "optimizer.beta2": 0.999,
        "optimizer.epsilon": 1e-8 if adamw else 1e-6,
        "optimizer.weight_decay": 0.01,
        "optimizer.clip_norm": 1.0,
    }
