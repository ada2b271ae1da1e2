"""Other people's protocols, worked out with transformers one text at a time."""

import math

import torch


def logprobs(model, ids):
    """Of each token but the first."""
    tokens = torch.tensor(ids)
    return model(tokens[None, :-1]).logits[0].log_softmax(-1)[range(len(ids) - 1), tokens[1:]]


def guide_perplexity(model, tokenizer, lines, length, stride):
    """Hugging Face's guide to the perplexity of fixed-length models, and the tokens it scores."""
    ids = torch.tensor([tokenizer.encode("\n\n".join(x if x.strip() else "" for x in lines))])
    nats = count = done = 0
    for start in range(0, ids.shape[1], stride):
        window = ids[:, start : start + length]
        labels = window.clone()
        labels[:, : max(1, done - start)] = -100
        if scored := int((labels != -100).sum()):
            nats, count = nats + scored * model(window, labels=labels).loss.item(), count + scored
        if (done := start + length) >= ids.shape[1]:
            break
    return math.exp(nats / count), count


def harness_nats(model, ids, length):
    """Chunks of `length` tokens, each read with as much before it as fits."""
    stream, nats = [model.config.eos_token_id, *ids], 0.0
    for done in range(0, len(ids), length):
        end = min(done + length, len(ids))
        nats -= logprobs(model, stream[max(0, end - length) : end + 1])[done - end :].sum().item()
    return nats


def lambada(model, tokenizer, passages):
    """The harness's accuracy and perplexity, and the accuracy of the last token."""
    words = lasts = nats = 0
    for text in passages:
        ids = tokenizer.encode(text)
        size = len(ids) - len(tokenizer.encode(text.rsplit(" ", 1)[0]))
        ids = ids[-model.config.n_positions - 1 :]
        scores = model(torch.tensor([ids[:-1]])).logits[0, -size:].log_softmax(-1)
        best = scores.argmax(-1).tolist()
        words, lasts = words + (best == ids[-size:]), lasts + (best[-1] == ids[-1])
        nats -= scores[range(size), ids[-size:]].sum().item()
    return {
        "accuracy": words / len(passages),
        "last_token_accuracy": lasts / len(passages),
        "perplexity": math.exp(nats / len(passages)),
    }


def greedy(model, ids, count):
    new = []
    while len(new) < count and model.config.eos_token_id not in new:
        new.append(int(model(torch.tensor([ids + new])).logits[0, -1].argmax()))
    return new


def greedy_line(model, tokenizer, prompt, count, room):
    new = greedy(model, tokenizer.encode(prompt)[-room:], count)
    return tokenizer.decode(new, skip_special_tokens=True).partition("\n")[0].strip()
