import pytest
import transformers

from tasks.grpo.plain import RECORDS, STOPS
from tasks.preferences.plain import save_model, write


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """With the models `model`, `other` and `scorer`, and `data.jsonl`."""
    folder = tmp_path_factory.mktemp("grpo")
    save_model(folder / "model", eos_token_id=STOPS), save_model(folder / "other", seed=1)
    save_model(folder / "scorer", auto=transformers.AutoModelForSequenceClassification, num_labels=1)
    for name in "model", "other":
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder / name)
        tokenizer.add_tokens(tokenizer.convert_ids_to_tokens(STOPS), special_tokens=True)
        tokenizer.save_pretrained(folder / name)
    write(folder / "data.jsonl", RECORDS)
    return folder
