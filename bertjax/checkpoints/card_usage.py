"""How to get bertjax's predictions from a fine-tuned export in transformers."""

from bertjax.config import ModelConfig, TaskSpec
from bertjax.tasks.span import ANSWER_PIECES

_WHOLE_TEXTS = """\
def logits(*texts):
    return model(**tokenizer(*texts, truncation=True, return_tensors="pt")).logits[0]


def predict({arguments}):
    scores = {scores}
    return {result}
"""
_BY_LABEL = "{{model.config.id2label[i]: p for i, p in enumerate(scores.{}.tolist())}}"
_RESULTS = {
    "classify": _BY_LABEL.format("softmax(-1)"),
    "multilabel": _BY_LABEL.format("sigmoid()"),
    "regress": "scores.item()",
}
_TAG = """\
def predict(words):
    inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
    best = model(**inputs).logits[0].argmax(-1).tolist()
    firsts = [inputs.word_to_tokens(word).start for word in range(len(words))]
    return [model.config.id2label[best[first]] for first in firsts]
"""
_SPAN = """\
def predict(question, context):
    # This reads one window. bertjax reads a longer context in several.
    inputs = tokenizer(question, context, truncation="only_second", return_tensors="pt")
    outputs = model(**inputs)
    starts, ends = outputs.start_logits[0].tolist(), outputs.end_logits[0].tolist()
    places = [at for at, part in enumerate(inputs.sequence_ids()) if part == 1]
    spans = [(a, b) for a in places for b in places if 0 <= b - a < {longest}]
    score, first, last = max((starts[a] + ends[b], a, b) for a, b in spans)
{no_answer}\
    return context[inputs.token_to_chars(first).start : inputs.token_to_chars(last).end].strip()
"""
_NO_ANSWER = """\
    if starts[{null}] + ends[{null}] - score > {threshold!r}:
        return ""
"""
_CHOICE = """\
def score(*texts):
    inputs = tokenizer(*texts, truncation=True, return_tensors="pt")
    return {output}.item()


def predict({arguments}, choices):
    return [score({texts}) for choice in choices]  # The highest wins.
"""
_BERT_CHOICE = "model(**{key: value[None] for key, value in inputs.items()}).logits"
_GPT_CHOICE = "model(**inputs).mc_logits"


def predict_function(spec: TaskSpec, model: ModelConfig) -> str:
    """Python that goes on from `tokenizer` and `model`. A language model needs none."""
    if spec.kind == "span":
        null = -1 if spec.markers and model.direction == "left" else 0
        rule = _NO_ANSWER.format(null=null, threshold=spec.threshold) * (spec.threshold is not None)
        return _SPAN.format(longest=spec.answer_length or ANSWER_PIECES, no_answer=rule)
    if spec.kind == "choice":
        arguments, texts = "context", "context, choice"
        if spec.texts == 2:
            arguments, texts = "context, question", 'context, f"{question} {choice}"'
            texts = 'f"{context} {question}", choice' if spec.markers else texts
        output = _BERT_CHOICE if model.direction == "both" else _GPT_CHOICE
        return _CHOICE.format(arguments=arguments, texts=texts, output=output)
    if spec.kind in _RESULTS:
        arguments = ("*texts", "text", "text, pair")[spec.texts]
        scores = f"logits({arguments})" + " + logits(pair, text)" * spec.both_orders
        return _WHOLE_TEXTS.format(arguments=arguments, scores=scores, result=_RESULTS[spec.kind])
    return _TAG if spec.kind == "tag" else ""


def by_hand(spec: TaskSpec) -> list[str]:
    """What bertjax does for this model, and transformers leaves to its user."""
    notes = {
        "The model was trained on both orders of a pair. In transformers, add the logits of the "
        "two.": spec.both_orders,
        "The model may give no answer. In transformers, give none where that outscores the best "
        f"span by more than {spec.threshold or 0:.6g}.": spec.threshold is not None,
        "The model was trained with the document around each sentence. In transformers, give the "
        "words around it too.": spec.document_context,
    }
    return [note for note, applies in notes.items() if applies]
