import pytest
import transformers

from tasks.preferences.plain import RECORDS, save_model, write


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """With the models `model`, `other` and `scorer`, and `data.jsonl`."""
    folder = tmp_path_factory.mktemp("preferences")
    save_model(folder / "model"), save_model(folder / "other", "llama", seed=1)
    save_model(folder / "scorer", auto=transformers.AutoModelForSequenceClassification, num_labels=1)
    write(folder / "data.jsonl", RECORDS)
    return folder
