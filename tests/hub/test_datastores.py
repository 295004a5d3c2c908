"""Datastores to and from the loopback Hub, through the real clients."""

import json

import pytest

from knn_pipeline import Datastore
from tests.hub.loopback import READER, STRANGER
from tests.hub.test_pipelines import files_of
from tests.reviews import FIXED, assert_close, reviews
from tests.tiny_models import save_tiny_embedder

pytestmark = pytest.mark.slow

PUSH = "push datastore ann/store --datastore STORE"
PUSH_GROWN = "push datastore ann/store --datastore GROWN"
ROWS = "len(Datastore.from_pretrained('ann/store'))"
KEY = "datasets/ann/store"


def test_round_trip_with_the_model(hub, user, expected, reviews_folder):
    pushed = user.command(f"{PUSH} --publish-model ann/model --public")
    assert pushed.out.splitlines()[-1] == f"{hub.url}/{KEY}"
    assert "public, so everyone can read these columns" in pushed.err
    assert "Columns that its readers can see: text, reason, mood, number" in pushed.out
    assert [(key, repo.private, len(repo.commits)) for key, repo in hub.repos.items()] == [
        (KEY, False, 2),
        ("ann/model", False, 2),
    ]
    model = json.loads(hub.repos[KEY].files["manifest.json"])["model"]
    assert (model["id"], model["commit"]) == ("ann/model", hub.repos["ann/model"].head)
    for content in (content for repo in hub.repos.values() for content in repo.files.values()):
        assert str(reviews_folder.parents[1]).encode() not in content

    assert_close(user.value("load('ann/store')(TEXTS)", token=None), expected)
    by_task = "pipeline('knn-explanation', model='ann/model', datastore='ann/store')(TEXTS)"
    assert_close(user.value(by_task, token=None), expected)

    hub.requests.clear()
    assert_close(user.value("load('ann/store')(TEXTS)", cached=True, offline=True), expected)
    assert_close(user.value("load('ann/store', local_files_only=True)(TEXTS)", cached=True), expected)
    assert hub.requests == []
    hub.fail("", "drop")
    assert_close(user.value("load('ann/store')(TEXTS)", cached=True), expected)


def test_a_second_push_is_one_commit_without_stale_files_and_the_first_stays_pinned(hub, user):
    first = json.loads(user.command(f"{PUSH} --json").out)
    repo = hub.repos[KEY]
    assert first["commit"] == repo.head
    card = repo.text("README.md").replace("tags:", "language: en\ntags:") + "\nAnn's own words.\n"
    repo.commit(repo.files | {"data/notes.txt": b"mine", "README.md": card.encode()})
    assert user.value(ROWS) == 150

    before = len(repo.commits)
    second = json.loads(user.command(f"{PUSH_GROWN} --json --public", cached=True).out)
    assert len(repo.commits) == before + 1
    assert repo.private and second["private"]
    assert set(repo.files) == {*second["files"], ".gitattributes", "data/notes.txt"}
    assert set(second["deleted"]) == set(first["files"]) - set(second["files"]) != set()
    card = repo.text("README.md")
    assert "Ann's own words." in card and "language: en" in card and "170 labelled" in card
    assert "150 labelled" not in card

    both = f"""
    from datasets import load_dataset
    old = pipeline('knn-explanation', model=MODEL, datastore='ann/store', datastore_revision=COMMIT).datastore
    len(old), {ROWS}, len(load_dataset('ann/store', split='train'))
    """
    assert user.value(both, COMMIT=first["commit"]) == [150, 170, 170]


def test_a_cached_datastore_is_refreshed_and_a_broken_download_leaves_it_whole(hub, user):
    user.command(PUSH)
    old = hub.repos[KEY].head
    user.command(PUSH_GROWN)
    new = hub.repos[KEY].commits.popitem()[1]
    assert user.value(ROWS) == 150
    hub.repos[KEY].commit(new)

    hub.fail(r"GET .*\.faiss", "cut")
    broken = user.run(ROWS, cached=True)
    assert broken.value == 150
    assert f"The cached copy is used (commit {old[:7]})" in broken.err
    assert user.value(ROWS, cached=True, offline=True) == 150
    hub.mend()
    assert user.value(ROWS, cached=True) == 170


def test_a_private_datastore_takes_a_token_and_a_cache_dir(hub, user, expected, tmp_path):
    user.command(f"{PUSH} --publish-model ann/model")
    assert [repo.private for repo in hub.repos.values()] == [True, True]
    for token in (None, STRANGER):
        assert "if it is private, log in" in user.error(ROWS, token=token)
    with_tokens = """
    first = load('ann/store', token=TOKEN, cache_dir='mine')
    second = pipeline('knn-explanation', model=MODEL, datastore='ann/store', datastore_token=TOKEN, cache_dir='other')
    first(TEXTS), second(TEXTS)
    """
    assert_close(user.value(with_tokens, token=None, TOKEN=READER), [expected, expected])
    assert {path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*/*--ann--*")} == {
        "mine/datasets--ann--store",
        "mine/models--ann--model",
        "other/datasets--ann--store",
    }


@pytest.mark.parametrize(
    ("requests", "fault", "words"),
    [
        ("", 401, "did not accept the credentials (401)"),
        ("", 429, "limiting requests (429"),
        ("resolve", 429, "limiting requests (429"),
        ("", 503, "Try again later"),
        ("", "drop", "the connection dropped"),
        (r"GET .*\.parquet", "cut", "the connection dropped"),
    ],
)
def test_hub_trouble_gets_one_message(hub, user, requests, fault, words):
    user.command(PUSH)
    hub.fail(requests, fault)
    printed = user.command("explain text --datastore ann/store --model MODEL", status=2).err
    assert printed.splitlines()[-1].startswith("Error: Cannot access the datastore 'ann/store'")
    assert words in printed.splitlines()[-1]
    assert "Traceback" not in printed


def test_what_is_not_there_is_named(hub, user):
    assert "the Hub has no such repository" in user.error(ROWS)
    assert "offline mode is on" in user.error(ROWS, offline=True)
    assert "local_files_only=True" in user.error("load('ann/store', local_files_only=True)")
    hub.create(KEY, {"rows.csv": b"text\n"})
    assert "no such revision" in user.error("load('ann/store', revision='v9')")
    assert "has no manifest.json" in user.error(ROWS)
    assert "holds other work (such as 'rows.csv')" in user.command(PUSH, status=2).err
    assert "Expected a repository's id" in user.command("push datastore a/b/c --datastore STORE", status=2).err
    assert "denied access (403" in user.command("push datastore bob/store --datastore STORE", status=2).err
    assert [len(repo.commits) for repo in hub.repos.values()] == [1]


@pytest.mark.parametrize(("requests", "fault", "after"), [("PUT", "drop", 2), ("PUT", 429, 1), ("/commit/", 500, 0)])
def test_an_upload_that_dies_midway_leaves_the_old_revision_whole(hub, user, requests, fault, after):
    user.command(PUSH)
    head, uploaded = hub.repos[KEY].head, len(hub.objects)
    hub.fail(requests, fault, after=after)
    printed = user.command(PUSH_GROWN, status=2).err
    assert printed.splitlines()[-1].startswith("Error: Cannot access the dataset 'ann/store'")
    assert len(hub.objects) > uploaded and hub.repos[KEY].head == head
    hub.mend()
    assert user.value(ROWS) == 150


def test_a_first_push_that_died_can_be_repeated(hub, user):
    hub.fail("PUT", "drop", after=1)
    user.command(PUSH, status=2)
    assert list(hub.repos[KEY].files) == [".gitattributes"]
    hub.mend()
    user.command(PUSH)
    assert user.value(ROWS) == 150


def test_a_local_model_is_noticed_and_offered(hub, user, expected, bert_folder):
    printed = user.command("push datastore store --datastore STORE").err
    assert f"only the local folder {bert_folder}" in printed and "--publish-model" in printed
    assert not any(str(bert_folder).encode() in content for content in hub.repos[KEY].files.values())
    assert "Say where that model is" in user.error("load('ann/store')")
    assert_close(user.value("load('ann/store', model=MODEL)(TEXTS)"), expected)

    user.command(PUSH, typing="n")
    assert list(hub.repos) == [KEY]
    assert "Publish it too, as ann/store-model?" in user.command(PUSH, typing="y").err
    assert_close(user.value("load('ann/store')(TEXTS)"), expected)


def test_a_local_sentence_encoder_stops_the_push(hub, user, bert_folder, tmp_path):
    embedder, store = save_tiny_embedder(tmp_path / "embedder"), tmp_path / "with-embedder"
    Datastore.build(reviews(60), model=bert_folder, label_columns="reason", embedder=embedder, out=store, **FIXED)
    assert "only the local folder" in user.error(f"Datastore.from_pretrained({str(store)!r}).push_to_hub('ann/store')")
    assert not hub.repos


def test_a_public_datastore_over_a_private_model_is_noticed(user):
    user.command("push datastore ann/first --datastore STORE --publish-model ann/model")
    assert "its model ann/model is not" in user.command(f"{PUSH} --model ann/model --public").err


def test_a_datastore_of_names_is_published_and_corrected_by_someone_else(hub, user, tmp_path):
    save_tiny_embedder(tmp_path / "encoder")
    hub.create("ann/encoder", files_of(tmp_path / "encoder"))
    publish = """
    reasons = {'late delivery': 'The parcel was slow.', 'good value': None}
    store = Datastore.from_reasons(reasons, model=MODEL, data=ROWS, embedder='ann/encoder')
    store.push_to_hub('ann/store', publish_model='ann/model', private=False)
    load(store)(TEXTS), store.to_confirm(12)
    """
    expected, guesses = user.value(publish, ROWS=[row["text"] for row in reviews(40)])
    card = hub.repos[KEY].text("README.md")
    assert "43 of the examples are model-labelled" in hub.repos["ann/model"].text("README.md")
    assert "| The parcel was slow. |" in card and 'explain("late delivery")' not in card
    assert "43 of these rows are model-labelled" in card and "huggingface.co/ann/encoder" in card
    assert "Accuracy" not in card and str(tmp_path.parent) not in card
    correct = """
    store = Datastore.from_pretrained('ann/store')
    found = load(store)(TEXTS), store.to_confirm(12)
    store.relabel({row['id']: row['label'] for row in found[1]})
    *found, store.label_sets['reason']['model_labelled']
    """
    assert_close(user.value(correct, token=None), [expected, guesses, 31])
