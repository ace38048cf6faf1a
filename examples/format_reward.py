"""A reward for GRPO that teaches a chat model to answer with one short sentence, and then to stop.

    cd examples
    python format_reward.py > questions.jsonl
    shardtrain +recipe=grpo model.pretrained=HuggingFaceTB/SmolLM2-135M-Instruct data.path=questions.jsonl \
        'objective.rewards=[format_reward.one_sentence]' generation.max_tokens=24 lora.rank=16
"""

import json
import re
from typing import Any

MOST_WORDS = 12
FORMS = "What is {}?", "Tell me about {}.", "Why do people like {}?", "Describe {}.", "Explain {} to a child."
TOPICS = "rain music chess coffee football poetry the_moon bread winter history gardening the_sea cycling"
TOPICS += " painting tea camping algebra cinema honey sailing dancing cheese astronomy swimming"


def one_sentence(completions: list[Any], **columns: Any) -> list[float]:
    """Half a point for a single whole sentence, and up to half for being brief, which shows the way there."""
    rewards = []
    for completion in completions:
        # A prompt that is a conversation gets its completion as a list of one message.
        text = (completion if isinstance(completion, str) else completion[0]["content"]).strip()
        is_sentence = bool(re.fullmatch(r"[A-Z][^.!?\n]* [^.!?\n]* [^.!?\n]*[.!]", text))
        rewards.append(0.5 * is_sentence + 0.5 * MOST_WORDS / max(len(text.split()), MOST_WORDS))
    return rewards


if __name__ == "__main__":
    for topic in TOPICS.split():
        for form in FORMS:
            print(json.dumps({"prompt": form.format(topic.replace("_", " "))}))
