"""Test the default rollout on prompts in which one of several parts decides the answer.

    python benchmarks/rollout.py [MODEL ...]

For each task, it prints how often the deciding part gets the top score from `alti_logit`, with and
without routing. The lean is the share that `alti` gives an irrelevant first part, over the mean
share of the other irrelevant parts.
"""

import random
import sys

import torch

import alti_lens as al

MODELS = "gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"
FIRST_SEED, PROMPTS = 1000, 24  # The settings were chosen on the seeds below 30.
NOUNS = (
    "apple river stone cloud tiger piano lemon window garden candle silver forest table horse "
    "bread music ocean paper glass chair money doctor winter coffee island mirror rabbit engine"
)
NAMES = "Anna Peter Maria David Laura James Sarah Robert Emma Daniel Lucy Henry Alice George"
CITIES = "Paris London Berlin Rome Madrid Tokyo Moscow Boston Chicago Dublin Sydney Toronto Vienna"
SMALL_TALK = (
    "It has been raining here all week, so I have hardly left the house.",
    "Work has been busy lately, and I keep forgetting to answer my letters.",
    "I finally finished that long novel, although the ending was a letdown.",
    "We are planning a dinner for some friends, and I still have to shop.",
)


def word_pairs(draw):
    """Return the parts of a prompt, and for each part a question and its answer."""
    words = draw.sample(NOUNS.split(), 12)
    pairs = zip(words[::2], words[1::2], strict=True)
    return [(f" {key}: {value},", f" {key}:", f" {value}") for key, value in pairs]


def sentences(draw):
    facts = zip(draw.sample(NAMES.split(), 6), draw.sample(CITIES.split(), 6), strict=True)
    return [
        (
            f" {name} moved away last year and now lives in {city}.",
            f" The city where {name} lives is",
            f" {city}",
        )
        for name, city in facts
    ]


def long_chat(draw):
    facts = zip(draw.sample(NAMES.split(), 12), draw.sample(NOUNS.split(), 12), strict=True)
    return [
        (
            f"User: {draw.choice(SMALL_TALK)} By the way, the password of {name} is {word}.\n"
            "Assistant: Thank you, I have made a note of that.\n",
            f"User: What is the password of {name}?\nAssistant: The password of {name} is",
            f" {word}",
        )
        for name, word in facts
    ]


def report(name):
    model = al.load(name)

    def ids(text):
        return model.tokenizer(text, add_special_tokens=False)["input_ids"]

    bos = model.to_tokens("")[0].tolist() if model.cfg.default_prepend_bos else []
    for task in (word_pairs, sentences, long_chat):
        hits, first, others = {"scores": 0, "unrouted": 0}, 0.0, 0.0
        for seed in range(FIRST_SEED, FIRST_SEED + PROMPTS):
            parts = task(random.Random(seed))
            deciding = seed % len(parts)
            _, question, answer = parts[deciding]
            each = [ids(text) for text, *_ in parts]
            prompt = bos + [id for part in each for id in part] + ids(question)

            def by_part(scores, each=each):
                sizes = [len(part) for part in each]
                split = scores[len(bos) : len(bos) + sum(sizes)].split(sizes)
                return torch.stack([part.sum() for part in split])

            why = al.alti_logit(model, prompt, ids(answer)[0])
            for field in hits:
                hits[field] += int(by_part(getattr(why, field)).argmax()) == deciding
            if deciding and task is not long_chat:
                shares = by_part(al.alti(model, prompt).scores)
                first += float(shares[0])
                others += float(shares[1:].sum() - shares[deciding]) / (len(parts) - 2)
        lean = f", lean {first / others:.2f}" if others else ""
        print(
            f"{name}, {task.__name__} ({len(prompt)} tokens), of {PROMPTS}: "
            f"routed {hits['scores']}, unrouted {hits['unrouted']}{lean}",
            flush=True,
        )


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        report(name)
