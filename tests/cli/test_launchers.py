"""Two CPU processes give the results of one."""

import json
import os
import shlex
import socket
import subprocess
import sys

import pandas
import pytest

from knn_pipeline import Datastore
from tests.helpers import command
from tests.reviews import assert_close, reviews

# One launch runs every verb, since starting the processes takes longer than the verbs do.
SCRIPT = """
import json, os, pathlib, sys
from knn_pipeline.cli.app import app
from knn_pipeline.models.transformer.runner import Runner
from knn_pipeline import KnnPipelineError

run, done = Runner.run, {}
def counted(self, rows, *arguments, **options):
    done[name] += len(rows)
    if name.startswith("no memory") and name.endswith(os.environ["RANK"]) and len(rows) > 10:
        raise MemoryError("out of memory")
    return run(self, rows, *arguments, **options)
Runner.run = counted
for name, arguments in json.loads(sys.argv[1]).items():
    done[name] = 0
    try:
        app(arguments, standalone_mode=False)
    except (KnnPipelineError, RuntimeError) as error:
        done[name] = str(error)
pathlib.Path(f"process-{os.environ['RANK']}.json").write_text(json.dumps(done))
"""


def commands(model, folder):
    lines = {
        "build": "build rows.csv --model {model} --label-column reason --layer 1 --site ffn_input --pooling mean "
        "--precision exact --k 8 --out {folder}/store",
        "mistake": "explain --input asked.csv --datastore {folder}/store --text-column missing",
        "no memory in 0": "explain --input asked.csv --datastore {folder}/store --output {folder}/lost0.json",
        "no memory in 1": "explain --input asked.csv --datastore {folder}/store --output {folder}/lost1.json",
        "explain": "explain --input asked.csv --datastore {folder}/store --output {folder}/explained.json",
        "report": "report asked.csv --datastore {folder}/store --out {folder}/report.json",
        "discover": "discover asked.csv --model {model} --precision exact --out {folder}/groups.json",
    }
    return {
        name: [word.format(model=model, folder=folder) for word in shlex.split(f"{line} --device cpu")]
        for name, line in lines.items()
    }


@pytest.fixture(scope="module")
def work(bert_folder, tmp_path_factory):
    """The tables, and in `alone` what one process makes of them."""
    folder = tmp_path_factory.mktemp("launchers")
    pandas.DataFrame(reviews(1200, noise=0.1)).to_csv(folder / "rows.csv", index=False)
    halves = zip(reviews(120, seed=1), reviews(120, seed=2), strict=True)
    pandas.DataFrame({"text": [f"{a['text']}! {b['text']}" for a, b in halves]}).to_csv(folder / "asked.csv")
    (folder / "verbs.py").write_text(SCRIPT)
    (folder / "alone").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, arguments in commands(bert_folder, "alone").items():
            command(*arguments, status=2 if name == "mistake" else 0)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_two_processes_share_the_work_and_give_the_results_of_one(launcher, work, bert_folder):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    line = {
        "torchrun": f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}",
        "accelerate": f"accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port}",
    }[launcher]
    (work / launcher).mkdir()
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    arguments = [sys.executable, "-m", *line.split(), "verbs.py", json.dumps(commands(bert_folder, launcher))]
    done = subprocess.run(arguments, capture_output=True, text=True, env=environment, cwd=work, timeout=600)
    assert done.returncode == 0, done.stderr

    first, second = (json.loads((work / f"process-{rank}.json").read_text()) for rank in range(2))
    assert "missing" in first["mistake"]
    assert all("out of memory" in first[f"no memory in {rank}"] for rank in range(2))
    assert second["build"] > 0
    assert all(first[name] == pytest.approx(second[name], rel=0.1) for name in ("explain", "report", "discover"))
    together, alone = (Datastore.from_pretrained(work / name / "store") for name in (launcher, "alone"))
    assert together.manifest == alone.manifest
    for name in ("explained.json", "report.json", "groups.json"):
        found, expected = ((work / one / name).read_text().replace(f"{one}/", "") for one in (launcher, "alone"))
        assert_close(json.loads(found), json.loads(expected))
