import json

import pytest

from tests.helpers import rows
from tests.sealed import run_sealed

pytestmark = pytest.mark.slow

SCRIPT = """
import json, pathlib, struct, marl, wandb
from tests.helpers import BRIEF
from wandb.proto.wandb_internal_pb2 import Record

def records(path):
    # A header, then LevelDB's log format: blocks of 32 KiB that hold pieces of records.
    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := -at % 32768) and room < 7:
            at += room
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""

def items(entries):
    return {".".join(each.nested_key) or each.key: json.loads(each.value_json) for each in entries}

settings = {**BRIEF, "wandb": "trial", "quiet": True}
marl.resume(marl.train("marl/rendezvous-v0", **settings, gif_every=4, out="good"), steps=160)
seen = {"runs": [], "history": [], "summary": {}}
for path in sorted(pathlib.Path("good/wandb").glob("offline-run-*/*.wandb")):
    for record in records(path):
        if record.HasField("run"):
            seen["runs"].append([record.run.project, record.run.run_id, items(record.run.config.update)])
        if record.HasField("history"):
            seen["history"].append(items(record.history.item))
        seen["summary"] |= items(record.summary.update)
pathlib.Path("seen.json").write_text(json.dumps(seen))

def fail(*_, **__):
    raise ConnectionError("the line is down")

wandb.Run.log = fail
marl.train("marl/rendezvous-v0", **settings, out="fails_later")
marl.train("marl/rendezvous-v0", **settings | {"wandb": "not:a?name"}, out="fails_at_once")
"""


def test_an_offline_run_mirrors_everything_and_a_failing_one_stops_nothing(tmp_path):
    result = run_sealed("-c", SCRIPT, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    seen, good = json.loads((tmp_path / "seen.json").read_text()), tmp_path / "good"

    assert {(project, name) for project, name, _ in seen["runs"]} == {("trial", (good / "wandb/id").read_text())}
    assert seen["runs"][0][2]["rounds"] == 2 and seen["runs"][-1][2]["steps"] == 160
    metrics = [row for row in seen["history"] if "seconds" in row]
    assert [{name: mirrored[name] for name in row} for row, mirrored in zip(rows(good), metrics, strict=True)] == rows(
        good
    )
    assert any(name.startswith("actions/") and value == "histogram" for name, value in metrics[0].items())
    uploaded = sorted(path.read_bytes() for path in good.glob("wandb/offline-run-*/files/media/**/*.gif"))
    kept = [path.read_bytes() for path in good.glob("gifs/*.gif")]
    assert len(kept) >= 4 and set(kept) <= set(uploaded)
    assert len(uploaded) <= len(kept) + 2  # the resumed run drew its best and its worst episode anew
    assert seen["summary"]["score"] == json.loads((good / "result.json").read_text())["mean_return"]

    assert result.stderr.count("W&B failed, and the run goes on") == 2 and "the line is down" in result.stderr
    assert all((tmp_path / name / "result.json").is_file() for name in ("fails_later", "fails_at_once"))
