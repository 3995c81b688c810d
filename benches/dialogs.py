"""A seeded stand-in for a sample of VisDial 1.0's validation set, whose text is random words.

The counts, and the lengths in BERT's tokens, were measured on that sample.
"""

import itertools
import random
from typing import Any

QUESTIONS, ANSWERS, DIALOGS = 45_237, 34_821, 97
ROUNDS, OPTIONS = 10, 100
# Short answers such as "yes", which are options in every round and the truth in about half.
STOCK_ANSWERS = 30
# Each is one token.
WORDS = (
    "a is it in on no the yes any can see are man dog red two sky day what this they wall tree "
    "room blue look there color white table photo people"
).split()


def stand_in() -> dict[str, Any]:
    draw = random.Random(0)

    def texts(count: int, mu: float, sigma: float) -> list[str]:
        lengths = (max(1, round(draw.lognormvariate(mu, sigma))) for _ in range(count))
        return [" ".join(draw.choices(WORDS, k=length)) for length in lengths]

    def favouring_short(pool: list[str], power: float) -> list[float]:
        return list(itertools.accumulate(len(text.split()) ** -power for text in pool))

    questions = texts(QUESTIONS, 1.77, 0.33)
    answers = texts(STOCK_ANSWERS, 0.3, 0.5) + texts(ANSWERS - STOCK_ANSWERS, 1.71, 0.6)
    question_weights = favouring_short(questions, 1.4)
    answer_weights = favouring_short(answers, 0.2)

    def one_round() -> dict[str, Any]:
        chosen = dict.fromkeys(range(STOCK_ANSWERS))
        while len(chosen) < OPTIONS:
            chosen[draw.choices(range(ANSWERS), cum_weights=answer_weights)[0]] = None
        options = list(chosen)
        is_stock = draw.random() < 0.5
        answer = draw.choice(options[:STOCK_ANSWERS] if is_stock else options[STOCK_ANSWERS:])
        draw.shuffle(options)
        return {
            "answer": answer,
            "gt_index": options.index(answer),
            "question": draw.choices(range(QUESTIONS), cum_weights=question_weights)[0],
            "answer_options": options,
        }

    dialogs = [
        {"image_id": number, "dialog": [one_round() for _ in range(ROUNDS)], "caption": caption}
        for number, caption in enumerate(texts(DIALOGS, 2.47, 0.26))
    ]
    return {"data": {"questions": questions, "answers": answers, "dialogs": dialogs}}
