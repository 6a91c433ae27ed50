import http.client
import json
import signal
import subprocess
import sys
from urllib.parse import urlencode, urlsplit

import pytest

from marl.browser.table import EpisodeTable
from marl.cli import main
from tests.helpers import ROOT

pytestmark = pytest.mark.slow


def get(address, path, headers=None, **query):
    connection = http.client.HTTPConnection(urlsplit(address).netloc, timeout=60)
    connection.request("GET", f"{path}?{urlencode(query)}", headers=headers or {})
    response = connection.getresponse()
    return response.status, response.read()


def line(number, score, **more):
    row = {"episode": number, "step": 10 * number, "env": "e", "length": 3, "return": score, "returns": {"a": score}}
    return json.dumps(row | more) + "\n"


def numbers(table, sort="episode", descending=False, **filters):
    return [row["episode"] for row in table.page(sort, descending, filters, 0)["rows"]]


def test_the_table_sorts_and_filters_with_missing_values_last(tmp_path):
    hit = {"info": {"hits": {"sum": 2, "final": 0}}, "end": "terminated"}
    (path := tmp_path / "a.jsonl").write_text(line(0, 5) + line(1, -1, **hit) + line(2, 3, end="truncated"))
    table = EpisodeTable(path)
    assert numbers(table, "return") == [1, 2, 0] and numbers(table, "agent/a", descending=True) == [0, 2, 1]
    assert numbers(table, "sum/hits") == numbers(table, "sum/hits", descending=True) == [1, 0, 2]
    assert numbers(table, **{"return": [None, 3]}) == [1, 2] and numbers(table, **{"sum/hits": [1, None]}) == [1]
    assert numbers(table, end="truncated") == [2] and numbers(table, end="other") == []


def test_the_table_follows_a_file_that_grows_is_cut_back_or_is_damaged(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(line(0, 1) + line(1, 1)[:20])
    table = EpisodeTable(path)
    assert numbers(table) == [0] and not table.page("step", False, {}, 0)["problems"]
    path.write_text(line(0, 1) + line(1, 1) + "{\n" + line(2, "high") + "[1]\n" + line(3, 1, end=7) + line(4, 1))
    assert numbers(table) == [0, 1, 4] and "left out: 4" in table.page("step", False, {}, 0)["problems"][0]
    path.write_text(line(0, 1) + "".join(line(number, 2) for number in range(1, 9)))
    assert numbers(table, **{"return": [2, 2]}) == list(range(1, 9))
    path.unlink()
    assert "cannot be read" in table.page("step", False, {}, 0)["problems"][0]


def test_it_answers_only_to_its_own_name_and_its_own_page(relay, serve):
    address = serve(relay)
    assert address.startswith("http://127.0.0.1:")
    assert get(address, "/api/runs") == (200, b'["relay"]')
    assert get(address, "/api/runs", {"Host": "elsewhere.test"})[0] == 400
    assert get(address, "/api/runs", {"Sec-Fetch-Site": "cross-site"})[0] == 403


def test_it_serves_nothing_outside_its_runs_and_writes_nothing(own, relay, serve):
    before = {path: path.stat().st_mtime_ns for path in own.rglob("*")}
    address = serve(own)
    assert get(address, "/../server.py")[0] == get(address, "/%2e%2e/server.py")[0] == 404
    for run in (str(relay), f"../{relay.parent.name}/relay", "."):
        assert get(address, "/api/overview", run=run)[0] == 400
    assert b"does not name one" in get(address, "/api/gif", play=f"own/{relay}/checkpoints/best@0")[1]
    for query in ({"kind": "../metrics"}, {"filters": "{"}, {"filters": "[1]"}, {"first": "-1"}):
        assert get(address, "/api/episodes", run="own", **query)[0] == 400
    assert get(address, "/api/gif", play="own/best@0")[1].startswith(b"GIF89a")
    assert before == {path: path.stat().st_mtime_ns for path in own.rglob("*")}


def test_the_command_refuses_a_folder_that_is_no_run_and_a_port_in_use(relay, serve, tmp_path, capsys):
    assert main(["browse", str(tmp_path)]) == 2
    assert main(["browse", str(relay), "--port", str(urlsplit(serve(relay)).port)]) == 2
    assert "Cannot listen on port" in capsys.readouterr().err


@pytest.mark.long
def test_the_command_prints_its_address_plays_and_stops_at_ctrl_c(relay):
    command = [sys.executable, "-m", "marl", "browse", relay]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert get(process.stdout.readline().split()[0], "/api/gif", play="relay/3")[1].startswith(b"GIF89a")
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()
