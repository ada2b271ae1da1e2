"""Learns a new vocabulary of any kind. The same text and settings always give the same one."""

import heapq
import io
import json
import logging
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2

from bertjax.config import TokenizerConfig, TokenizerKind
from bertjax.errors import UserError
from bertjax.tokenizer import pipeline
from bertjax.tokenizer.pipeline import CONTINUATION, END_OF_WORD, SPACE_MARKER, Casing, Pipeline
from bertjax.tokenizer.spiece import Spiece
from bertjax.tokenizer.tokenizer import Specials, Tokenizer, utf8

# This share of the sample is split evenly among the sources. The rest goes by their size.
_RESERVED_SHARE = 0.25
_LEAST_QUOTA = 16
_LONGEST_CHUNK = 2000

log = logging.getLogger(__name__)

_SPELLINGS = {
    "pad": "[PAD]",
    "unk": "[UNK]",
    "cls": "[CLS]",
    "sep": "[SEP]",
    "mask": "[MASK]",
    "eos": "<|endoftext|>",
}
_NEEDLESS_ROLE = {"wordpiece": "eos", "byte-bpe": "unk"}
_BYTES = 256
# Rare characters may take half the vocabulary, and more only to cover this much of the text.
_WANTED_COVERAGE = 0.9995
_LEAST_COVERAGE = 0.9


def train_tokenizer(sources: Sequence[Iterable[str]], config: TokenizerConfig) -> Tokenizer:
    """Learns a tokenizer from a sample of the sources, each of which is read once."""
    kind, size = config.kind, config.vocab_size
    casing = Casing(bool(config.lowercase), bool(config.strip_accents), bool(config.nfc))
    names = {role: name for role, name in _SPELLINGS.items() if role != _NEEDLESS_ROLE.get(kind)}
    specials = Specials(**{role: index for index, role in enumerate(names)})
    least = len(names) + {"byte-bpe": _BYTES, "sentencepiece": _BYTES + 2}.get(kind, 2)
    if size < least:
        raise UserError(f"tokenizer.vocab_size is {size}, but {kind} needs at least {least}.")

    sample = sample_text(sources, config.sample_megabytes)
    if normalizer := pipeline.normalizer(casing, bert=kind in ("wordpiece", "word-bpe")):
        sample = [normalizer.normalize_str(text) for text in sample]
    if not any(text.strip() for text in sample):
        raise UserError("There is no text to learn a vocabulary from. Check the data's files.")

    engine: Pipeline | Spiece
    if kind == "sentencepiece":
        engine = Spiece(_train_unigram(sample, size), casing, specials.mask)
    else:
        vocab, merges = _train_merges(kind, sample, size, list(names.values()))
        spec = pipeline.assemble(kind, vocab, merges, casing, names.get("unk"))
        # In training, a byte-level mask hides a piece together with the space before it.
        spec["added_tokens"] = [
            pipeline.added_token(vocab[name], name, lstrip=(kind, role) == ("byte-bpe", "mask"))
            for role, name in names.items()
        ]
        engine = Pipeline(spec)
    tokenizer = Tokenizer(kind, specials, *casing, engine)
    if tokenizer.vocab_size < size:
        log.warning(
            f"The text supports only {tokenizer.vocab_size} of the {size} pieces asked for, so "
            f"the vocabulary has {tokenizer.vocab_size}."
        )
    return tokenizer


def _train_merges(
    kind: TokenizerKind, sample: list[str], size: int, specials: list[str]
) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Learns a vocabulary and merges by BPE. WordPiece uses the vocabulary alone."""
    if kind == "byte-bpe":
        symbols = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    else:
        symbols, sample = _word_alphabet(kind, sample, size - len(specials))
    affixes: dict[str, dict[str, Any]] = {
        "wordpiece": {"continuing_subword_prefix": CONTINUATION},
        "word-bpe": {"end_of_word_suffix": END_OF_WORD},
    }
    # Ids break ties between merges, and the trainer would hand out the symbols' in hash order.
    seeds = specials + sorted(symbols, key=lambda symbol: (len(symbol), symbol))
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, special_tokens=seeds, show_progress=False, **affixes.get(kind, {})
    )
    library = tokenizers.Tokenizer(tokenizers.models.BPE())
    library.pre_tokenizer = pipeline.pre_tokenizer(kind)
    library.train_from_iterator(sample, trainer)
    model = json.loads(library.to_str())["model"]
    return model["vocab"], [(left, right) for left, right in model["merges"]]


def _word_alphabet(
    kind: TokenizerKind, sample: list[str], room: int
) -> tuple[list[str], list[str]]:
    """Returns BPE's initial symbols, and the sample without the characters that never merge."""
    counts = _count_characters(sample)
    words = pipeline.pre_tokenizer(kind).pre_tokenize_str
    normalizer = pipeline.normalizer(Casing(False, False, False), bert=True)
    assert normalizer is not None
    symbols, joining = {}, set()
    for character in counts:
        # Punctuation and Chinese characters are always words of their own, so need one symbol.
        alone = character if kind == "wordpiece" else character + END_OF_WORD
        inside = CONTINUATION + character if kind == "wordpiece" else character
        pair = len(words(normalizer.normalize_str(character * 2)))
        symbols[character] = [[], [alone, inside], [alone]][pair]
        if pair == 1:
            joining.add(character)
    counts = Counter({character: n for character, n in counts.items() if symbols[character]})
    kept = _commonest(counts, {character: len(symbols[character]) for character in counts}, room)

    lost = 1 - sum(counts[character] for character in kept) / counts.total()
    if lost > 1 - _LEAST_COVERAGE:
        raise UserError(
            f"The vocabulary has room for only {len(kept)} of the text's {len(counts)} different "
            f"characters, so {lost:.0%} of it would be unknown. Raise tokenizer.vocab_size, or "
            "use tokenizer.kind byte-bpe."
        )
    if len(kept) < len(counts):
        log.warning(
            f"The {len(counts) - len(kept)} rarest of {len(counts)} characters ({lost:.3%} of the "
            "text) are left out and become [UNK]. A larger tokenizer.vocab_size keeps more."
        )
    others = re.compile(f"[^ {re.escape(''.join(sorted(joining & set(kept))))}]+")
    alphabet = [symbol for character in kept for symbol in symbols[character]]
    return alphabet, [others.sub(" ", text) for text in sample]


def _train_unigram(sample: list[str], size: int) -> bytes:
    counts = _count_characters(sample)
    # The trainer reserves these, and would skip a whole text that holds the last.
    for character in f" {SPACE_MARKER}\0▅":
        del counts[character]
    room = size - len(_SPELLINGS) - _BYTES - len(SPACE_MARKER)
    kept = _commonest(counts, dict.fromkeys(counts, 1), room)
    # Characters that are left out fall back to their bytes.
    stretches = re.compile(f"[ {re.escape(''.join(kept))}]+")
    # A space has no bytes to fall back to, so it needs a piece even if the text has none.
    texts = [*sample, " "]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.Train(
        sentence_iterator=(part for text in texts for part in stretches.findall(text)),
        model_writer=model,
        vocab_size=size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        max_sentence_length=2**20,
        pad_id=0,
        pad_piece=_SPELLINGS["pad"],
        unk_id=1,
        unk_piece=_SPELLINGS["unk"],
        bos_id=-1,
        eos_id=-1,
        control_symbols=list(_SPELLINGS.values())[2:],
        # Together these make decoding give back the text.
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        # Sums are rounded thread by thread, so the count must not follow the machine.
        num_threads=4,
        minloglevel=2,
    )
    return _with_round_scores(model.getvalue())


def _with_round_scores(model: bytes) -> bytes:
    """Rounds scores to 256ths, whose float32 sums are exact, so both libraries break ties alike."""
    schema: Any = sentencepiece_model_pb2
    proto = schema.ModelProto.FromString(model)
    for row in proto.pieces:
        row.score = round(row.score * 256) / 256
    return proto.SerializeToString()


def _count_characters(sample: list[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for text in sample:
        counts.update(text)
    return counts


def _commonest(counts: Counter[str], costs: dict[str, int], room: int) -> list[str]:
    """Returns the commonest characters that fit in `room` vocabulary entries."""
    kept, used, covered, wanted = [], 0, 0, _WANTED_COVERAGE * counts.total()
    for character in sorted(counts, key=lambda character: (-counts[character], character)):
        used += costs[character]
        if used > (room if covered < wanted else room / 2):
            break
        kept.append(character)
        covered += counts[character]
    return kept


def sample_text(sources: Sequence[Iterable[str]], megabytes: float) -> list[str]:
    """Draws short chunks from every source by reservoir sampling: all the text, if it fits."""
    budget = int(megabytes * 1e6)
    quota = int(budget * _RESERVED_SHARE / max(len(sources), 1))
    if quota < _LEAST_QUOTA:
        enough = len(sources) * _LEAST_QUOTA / _RESERVED_SHARE / 1e6
        raise UserError(
            f"A sample of {megabytes} MB is too small to draw on {len(sources)} sources. Raise "
            f"tokenizer.sample_megabytes above {enough:g}."
        )
    length = min(max(budget // 500, 32), _LONGEST_CHUNK)
    keys = random.Random(0)
    reserved: list[bytes] = []
    shared, room = _Reservoir(), budget
    for source in sources:
        own = _Reservoir()
        for chunk in _chunks(source, length):
            own.add(keys.random(), utf8(chunk))
            while own.size > quota and len(own.heap) > 1:
                shared.add(*own.pop())
                shared.shrink(room)
        if own.size > quota:
            # Among thousands of sources, one chunk is already more than a fair share.
            key, whole = own.pop()
            fitting = whole[:quota].decode(errors="ignore")
            head = fitting[: _break(fitting, 0, len(fitting))].encode()
            own.add(key, head)
            shared.add(key, whole[len(head) :])
        reserved += [chunk for _, chunk in own.heap]
        room -= own.size
        shared.shrink(room)
    return [chunk.decode() for chunk in (*reserved, *(chunk for _, chunk in shared.heap))]


@dataclass
class _Reservoir:
    """A heap of chunks under random keys. The lowest key is evicted first."""

    heap: list[tuple[float, bytes]] = field(default_factory=list)
    size: int = 0

    def add(self, key: float, chunk: bytes) -> None:
        heapq.heappush(self.heap, (key, chunk))
        self.size += len(chunk)

    def pop(self) -> tuple[float, bytes]:
        key, chunk = heapq.heappop(self.heap)
        self.size -= len(chunk)
        return key, chunk

    def shrink(self, limit: int) -> None:
        while self.size > limit:
            self.pop()


def _chunks(texts: Iterable[str], length: int) -> Iterator[str]:
    """Yields chunks of about `length` characters, by cutting long texts and joining short ones."""
    pending = ""
    for text in texts:
        if pending and len(pending) + len(text) >= length:
            yield pending
            pending = ""
        start = 0
        while len(text) - start > length:
            end = _break(text, start, start + length)
            yield text[start:end]
            start = end
        pending += ("\n" if pending and text else "") + text[start:]
    if pending:
        yield pending


def _break(text: str, start: int, limit: int) -> int:
    """Returns where to cut: before the last space, which belongs to the word after it."""
    last = max(text.rfind(" ", start, limit), text.rfind("\n", start, limit))
    return last if last > start else limit
