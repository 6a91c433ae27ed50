"""What recording episodes costs, and how quick their browser is. Run these on an idle machine.

python experiments/episodes.py recording PRESET [FLAGS]    the share of a run that it takes, with no workers
python experiments/episodes.py browsing RUN                in Chromium, with the run's log repeated to a million rows
"""

import functools
import importlib
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from marl.rollout.logbook import Logbook
from marl.runs.logs import read_rows
from marl.runs.tapes import Shelf
from marl.training.archive import Archive

EPISODES = 1_000_000
# None of these calls another. Writing the rows of episodes.jsonl is counted too.
TIMED = {Logbook: ("begin", "hear", "step", "finish", "take"), Archive: ("on_rollout_end", "_write_rows", "_shelve")}


def recording(preset, *flags):
    seconds = []

    def timed(method):
        @functools.wraps(method)
        def call(*arguments):
            start = time.perf_counter()
            result = method(*arguments)
            seconds.append(time.perf_counter() - start)
            return result

        return call

    for kind, names in TIMED.items():
        for name in names:
            setattr(kind, name, timed(getattr(kind, name)))
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        alone = ["--workers=0", "--threads=1", "--quiet", f"--out={run}"]
        importlib.import_module(f"marl.experiments.{preset}").main([*alone, *flags])
        last = read_rows(run, "metrics")[-1]
        size = Shelf(run).size() / 1e6
    print(f"{preset}: {sum(seconds) / last['seconds']:.1%} of the time, and {size:.1f} MB for {last['step']:,} steps")


def browsing(run):
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder = shutil.copytree(run, Path(scratch, "run"), ignore=shutil.ignore_patterns("replay"))
        rows = read_rows(folder, "episodes")
        with (folder / "episodes.jsonl").open("w") as log:
            for number, row in zip(range(EPISODES), itertools.cycle(rows)):
                log.write(json.dumps(row | {"episode": number}) + "\n")
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()

        start = time.perf_counter()
        command = [sys.executable, "-m", "marl", "browse", folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                address = server.stdout.readline().split()[0]
                print(f"The server starts in {time.perf_counter() - start:.1f} s.")
                visit(page, address)
            finally:
                server.terminate()


def visit(page, address):
    def report(what, work, condition):
        start = time.perf_counter()
        work()
        page.wait_for_function(f"() => {condition}", timeout=0)
        print(f"{what} in {time.perf_counter() - start:.2f} s.")

    is_listed = "document.querySelector('#episodes tbody tr') && curves.charts.length"
    report("The page opens", lambda: page.goto(address), is_listed)
    report("It has read the whole log", lambda: None, "!isPartial")
    by_return = page.get_by_role("button", name="return", exact=True)
    report("It sorts", by_return.click, "document.querySelector('th[aria-sort=ascending]')")
    report("An episode plays", page.locator("button.link").first.click, "player.step > 0")


if __name__ == "__main__":
    {"recording": recording, "browsing": browsing}[sys.argv[1]](*sys.argv[2:])
