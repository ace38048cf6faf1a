"""The reward of the GRPO comparison."""

GROUP_SIZE, MAX_TOKENS = 8, 64


def characters(completions, **columns):
    """It differs within nearly every group, so that each completion has a gradient."""
    return [len(completion[0]["content"]) / 100 for completion in completions]
