import pytest

from tests.rationales import world


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return world.save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def models(base, tmp_path_factory):
    """The five models, trained where label and rationale share their evidence."""
    return world.train_shared(tmp_path_factory.mktemp("shared"), base)


@pytest.fixture(scope="session")
def separate(base, tmp_path_factory):
    """An I→OR model whose rationale rests on another word than its label."""
    return world.train_separate(tmp_path_factory.mktemp("separate"), base)


@pytest.fixture
def writing(monkeypatch):
    """Makes every model write these texts in turn, and returns a list that gets the prompts which it reads."""
    tokenizer, prompts = world.word_tokenizer("$A [END]"), []

    def writing(texts=("one",)):
        def generate(_network, input_ids, **_):
            prompts.extend(tokenizer.batch_decode(input_ids, skip_special_tokens=True))
            written = [texts[i % len(texts)] for i in range(len(input_ids))]
            return tokenizer(written, padding=True, return_tensors="pt")["input_ids"]

        monkeypatch.setattr(world.T5ForConditionalGeneration, "generate", generate)
        return prompts

    return writing
