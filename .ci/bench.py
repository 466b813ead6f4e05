#!/usr/bin/env python3
"""Measure cyberbrain.py through its real interfaces, in throw-away homes.

    bench.py [NOTES ...]   times, for stores of these sizes (default 1000 10000)
    bench.py recall DIR    the quality of recall and reminders on the question sets DIR/*.json
    bench.py all DIR       both

A time is a median, divided by the median of `python3 -IS -c pass` taken in turns with it.
A question set is a list of {"notes": {name: markdown}, "queries": [{"query", "notes", "evidence"}]}.
"""

import itertools
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

SCRIPT = Path(__file__).resolve().parent.parent / "cyberbrain.py"
PYTHON = os.path.realpath(sys.executable)
EVERYDAY = ["yes", "continue", "run the tests again", "commit and push", "why did that fail?", "looks good, thanks"]
# A model that answers at once, so that only the script's own share of a compile is timed.
MODEL = """#!/bin/sh
source=$(grep -o 'r4-[0-9a-f]\\{12\\}' | tail -n 1)
printf '{"structured_output":{"pages":[{"name":"new","add":[{"text":"Of %s.","sources":["%s"]}]}]}}' $source $source
"""
# Prints the peak memory of the command that it is given, in MB.
PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))"""

Row = tuple[str, float]


class Machine:
    """A throw-away home with the script installed and one project."""

    def __init__(self, home: Path) -> None:
        self.home, self.project, self.cbl = home, home / "shop", str(home / ".local/bin/cbl")
        self.notes, self.vault = self.project / ".cyberbrain/notes", home / ".local/share/second-brain"
        self.env = {"HOME": str(home), "PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "SB_CLAUDE_CMD": "/none"}
        self.project.mkdir()
        self.run("git", "init", "-q")
        self.run(PYTHON, str(SCRIPT), "install", ".", "--host", "claude")
        self.hooks = json.loads((home / ".claude/settings.json").read_text())["hooks"]

    def run(self, *argv: str, stdin: bytes = b"") -> str:
        done = subprocess.run(argv, cwd=self.project, env=self.env, input=stdin, capture_output=True, check=True)
        return done.stdout.decode()

    def hook(self, event: str, session: str = "s", **fields: object) -> str:
        """Run the installed command line, as the host does."""
        payload = json.dumps({"session_id": session, "cwd": str(self.project)} | fields).encode()
        return self.run("/bin/sh", "-c", self.hooks[event][0]["hooks"][0]["command"], stdin=payload)

    @contextmanager
    def server(self) -> Iterator[Callable[..., str]]:
        pipe = subprocess.PIPE
        with subprocess.Popen([self.cbl, "mcp"], cwd=self.project, env=self.env, stdin=pipe, stdout=pipe) as process:

            def call(tool: str, /, **arguments: object) -> str:
                assert process.stdin and process.stdout
                request = {"id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}
                process.stdin.write(json.dumps(request).encode() + b"\n")
                process.stdin.flush()
                result = json.loads(process.stdout.readline())["result"]
                assert not result["isError"], result
                return str(result["content"][0]["text"])

            yield call

    def ratio(self, work: Callable[[int], object], runs: int = 21, before: Callable[[int], object] = int) -> float:
        times, floors = [], []
        for number in range(runs):
            before(number)
            times.append(seconds(work, number))
            floors += [seconds(self.run, PYTHON, "-IS", "-c", "pass") for _ in range(1 if runs > 9 else 7)]
        return statistics.median(times) / statistics.median(floors)

    def command(self, *words: str, runs: int = 21, before: Callable[[int], object] = int) -> float:
        return self.ratio(lambda n: self.run(self.cbl, *(word.replace("#", str(n)) for word in words)), runs, before)


@contextmanager
def machine() -> Iterator[Machine]:
    with tempfile.TemporaryDirectory() as home:
        yield Machine(Path(home).resolve())


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def put(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


# ── Times ─────────────────────────────────────────────────────────────────────────────────────────


@cache
def sentences() -> list[str]:
    """Real technical prose that every machine has: the docstrings of the standard library."""
    library, found = Path(sysconfig.get_path("stdlib")), []
    for path in sorted([*library.glob("*.py"), *library.glob("[!st]*/*.py")]):
        for docstring in re.findall(r'(?s)"""(.*?)"""', path.read_text("utf-8", "replace")):
            found += re.findall(r"[A-Z][^.]{40,200}\.(?= |$)", " ".join(docstring.split()))
    return [sentence for sentence in found if not re.search("(?i)passw|token|secret|cookie|<!--", sentence)]


def prose(chance: random.Random, size: int) -> str:
    text, pool = "", sentences()
    start = chance.randrange(len(pool))
    while len(text) < size:
        text += " ".join(pool[(start + chance.randrange(300)) % len(pool)] for _ in range(3)) + "\n\n"
    return text


def fill_store(box: Machine, chance: random.Random, notes: int) -> None:
    for number in range(notes):
        header = f"id: {number:026}\nname: note-{number}\nring: 2\nkind: knowledge\ncreated: 2026-12-01T09:12:03Z\n"
        put(
            box.notes / f"r2/note-{number}.md",
            f"---\n{header}updated: 2026-12-01T09:12:03Z\n---\n\n{prose(chance, 1250)}",
        )
    for number in range(5):
        put(box.notes / f"r0/rule-{number}.md", prose(chance, 200))
    for name in ("MEMORY", "LEARNINGS"):
        entries = (f"## 2026-01-01 — {name} {number}\n{prose(chance, 1)}" for number in range(55))
        put(box.home / f"brain/{name}.md", "".join(entries))


def fill_vault(box: Machine, chance: random.Random, pages: int, days: int) -> None:
    for number in range(days):
        entries = (f"## 10:00 Turn\n<!-- cbl a {number}x{n} - -->\nAsked: {prose(chance, 600)}" for n in range(10))
        day = time.strftime("%Y-%m-%d", time.gmtime(time.time() - 86_400 * (number + 1)))
        put(box.vault / f"raw/shop/{day}.md", "".join(entries))
    for number in range(pages):
        claims = (f"- {chance.choice(sentences())} ([r4-{number:012}](../../raw/shop/x.md))\n" for _ in range(8))
        put(box.vault / f"wiki/shop/page-{number}.md", f"# Page {number}\n\n## Facts\n\n{''.join(claims)}")


def time_store(box: Machine, chance: random.Random) -> Iterator[Row]:
    questions = ["why " + " ".join(chance.choice(sentences()).split()[1:10]) + "?" for _ in range(41)]
    words = [chance.choice(re.findall("[a-z]{5,}", question) or ["value"]) for question in questions]
    yield "scan --full", box.command("scan", "--full", runs=1)
    yield "scan --full, peak MB", float(box.run(PYTHON, "-c", PEAK, box.cbl, "scan", "--full"))
    yield "CLI recall, a question", box.ratio(lambda n: box.run(box.cbl, "recall", questions[n]))
    yield "CLI write", box.command("write", "--name", "cli-#", "--body", "A fact.")
    yield "CLI remember", box.command("remember", "Fact # holds.")
    yield "CLI forget", box.command("forget", "cli-#")
    yield "CLI restore", box.command("restore", "cli-#")
    for name in ("context", "init", "install", "scan", "list", "status", "doctor"):
        yield f"CLI {name}", box.command(name, runs=5)
    listing = b'{"id": 0, "method": "initialize"}\n{"id": 1, "method": "tools/list"}\n'
    yield "MCP spawn to tools/list", box.ratio(lambda _: box.run(box.cbl, "mcp", stdin=listing))
    calls = [
        {"id": 1, "method": "tools/call", "params": {"name": "recall", "arguments": {"query": q}}} for q in questions
    ]
    yield (
        "MCP server, peak MB",
        float(box.run(PYTHON, "-c", PEAK, box.cbl, "mcp", stdin="\n".join(map(json.dumps, calls)).encode())),
    )
    with box.server() as call:
        citation, bodies = call("recall", query="value")[:15], [prose(chance, 1250) for _ in range(21)]
        yield "MCP recall, one word", box.ratio(lambda n: call("recall", query=words[n]), 41)
        yield "MCP recall, a question", box.ratio(lambda n: call("recall", query=questions[n]), 41)
        yield "MCP recall_id", box.ratio(lambda _: call("recall_id", citation=citation))
        yield "MCP write", box.ratio(lambda n: call("write", name=f"mcp-{n}", body=bodies[n]))
        yield "MCP remember", box.ratio(lambda n: call("remember", text=f"Other fact {n} holds."))
        yield "MCP forget", box.ratio(lambda n: call("forget", target=f"mcp-{n}"))
        yield "MCP status", box.ratio(lambda _: call("status"), 5)
    box.run(box.cbl, "install", "--reminders")
    yield "user-prompt-submit with reminders", box.ratio(lambda n: box.hook("UserPromptSubmit", prompt=questions[n]))
    box.run(box.cbl, "install", "--no-reminders")


def time_hooks(box: Machine) -> Iterator[Row]:
    call: dict[str, Any] = {"tool_name": "Bash", "tool_input": {"command": "pytest -q tests/test_upload.py"}}
    linked = json.dumps({"session_id": "s"} | call).encode()
    large = json.dumps({"session_id": "s", "tool_response": {"stdout": "a line of output\n" * 300_000}} | call).encode()

    def work(number: int) -> None:
        box.hook("PostToolUse", f"s{number}", **call)

    box.hook("SessionEnd")
    yield "session-start", box.ratio(lambda _: box.hook("SessionStart"))
    yield "subagent-start", box.ratio(lambda _: box.hook("SubagentStart"))
    yield "user-prompt-submit", box.ratio(lambda _: box.hook("UserPromptSubmit", prompt="Fix the flaky upload test"))
    yield "post-tool-use", box.ratio(lambda _: box.hook("PostToolUse", "s", **call))
    yield "post-tool-use, through a link", box.ratio(lambda _: box.run(box.cbl + "-post-tool-use", stdin=linked))
    yield "post-tool-use, 5 MB", box.ratio(lambda _: box.run(box.cbl + "-post-tool-use", stdin=large))
    yield "post-tool-use-failure", box.ratio(lambda _: box.hook("PostToolUseFailure", "s", error="Exit code 1", **call))
    box.hook("SessionEnd")
    yield "stop", box.ratio(lambda n: box.hook("Stop", f"s{n}", last_assistant_message="Done."), before=work)
    yield "session-end", box.ratio(lambda n: box.hook("SessionEnd", f"s{n}"), before=work)


def time_wiki(box: Machine, chance: random.Random) -> Iterator[Row]:
    yield "CLI hygiene", box.command("hygiene", runs=3)
    shutil.rmtree(box.vault / "raw/shop")
    put(model := box.home / "model", MODEL)
    model.chmod(0o755)
    box.env["SB_CLAUDE_CMD"] = str(model)

    def capture(number: int) -> None:
        put(box.vault / f"raw/shop/new-{number}.md", prose(chance, 8000))

    yield "CLI compile, one batch", box.command("compile", runs=3, before=capture)
    box.run("git", "init", "-q", "--bare", str(box.home / "remote"))
    box.run(box.cbl, "init", "--remote", str(box.home / "remote"))
    yield "CLI sync", box.command("sync", runs=3, before=lambda n: capture(n + 9))


def time_import(box: Machine, chance: random.Random, turns: int) -> Iterator[Row]:
    """The records are shaped like Claude Code's: a sixth of the bytes is conversation."""
    path, usage = box.home / "past.jsonl", {f"field_{number}": {"tokens": number} for number in range(20)}
    with path.open("w") as file:
        for number in range(turns):
            call = {"type": "tool_use", "id": "t", "name": "Bash", "input": {"command": f"pytest -k case_{number}"}}
            result = {"type": "tool_result", "tool_use_id": "t", "content": prose(chance, 1000)}
            steps: list[tuple[str, object]] = [("assistant", [call]), ("user", [result])] * 4
            for kind, content in [("user", prose(chance, 1)), *steps, ("assistant", prose(chance, 500))]:
                stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(1_700_000_000 + 900 * number))
                record = {"type": kind, "promptId": f"p{number}", "timestamp": stamp, "sessionId": f"s{number // 20}"}
                print(json.dumps(record | {"message": {"content": content, "usage": usage}}), file=file)
                print(json.dumps({"type": "api-request", "body": [result, usage] * 3}), file=file)
    parse = "import json, sys\nfor line in open(sys.argv[1], 'rb'): json.loads(line)"
    baseline, start = seconds(box.run, PYTHON, "-IS", "-c", parse, str(path)), time.perf_counter()
    peak = float(box.run(PYTHON, "-IS", "-c", PEAK, box.cbl, "import", str(path)))
    yield "import, time over that of json.loads", (time.perf_counter() - start) / baseline
    yield "import, MB read", path.stat().st_size / 1e6
    yield "import, peak MB", peak


def time_all(notes: int) -> Iterator[Row]:
    """Beside N notes, the hooks and the wiki commands also have N/2 pages and up to two years of journals."""
    chance = random.Random(notes)
    with machine() as box:
        fill_store(box, chance, notes)
        yield (
            "the unit, in ms",
            statistics.median(seconds(box.run, PYTHON, "-IS", "-c", "pass") for _ in range(21)) * 1000,
        )
        yield from time_store(box, chance)
        fill_vault(box, chance, notes // 2, min(730, notes * 73 // 1000))
        yield from time_hooks(box)
        yield from time_wiki(box, chance)
        yield from time_import(box, chance, min(notes, 10_000) * 7 // 10)


def print_times(sizes: list[int]) -> None:
    columns = [dict(time_all(size)) for size in sizes]
    print("| | " + " | ".join(f"{size:,} notes" for size in sizes) + " |\n|---" + "|--:" * len(sizes) + "|")
    for name in columns[0]:
        print(f"| {name} | " + " | ".join(f"{c[name]:.{0 if c[name] >= 20 else 1}f}" for c in columns) + " |")


# ── Quality ───────────────────────────────────────────────────────────────────────────────────────


@contextmanager
def stocked(store: dict[str, Any]) -> Iterator[Machine]:
    with machine() as box:
        for name, text in store["notes"].items():
            put(box.notes / "r2" / f"{name}.md", text)
        yield box


def names_in(reply: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"(?m)^r\d-[0-9a-f]{12} (\S+)", reply)))


def score_recall(stores: list[dict[str, Any]]) -> list[float]:
    """Return hit@1, hit@5, and how often the reply shows the evidence."""
    rows = []
    for store in stores:
        with stocked(store) as box, box.server() as call:
            for query in store["queries"]:
                reply = call("recall", query=query["query"])
                hits = [bool(set(names_in(reply)[:k]) & set(query["notes"])) for k in (1, 5)]
                rows.append([*hits, any(evidence in reply for evidence in query["evidence"])])
    return [statistics.mean(column) for column in zip(*rows)]


def score_reminders(store: dict[str, Any], unrelated: list[str]) -> list[float]:
    """Return how often a store's own question brings its note, and how often an unrelated prompt brings any."""
    sessions = map(str, itertools.count())
    with stocked(store) as box:
        box.run(box.cbl, "install", "--reminders")
        box.run(box.cbl, "scan")

        def reminded(prompt: str) -> list[str]:
            output = json.loads(box.hook("UserPromptSubmit", next(sessions), prompt=prompt) or "{}")
            return names_in(output.get("hookSpecificOutput", {}).get("additionalContext", ""))

        right = [bool(set(reminded(query["query"])) & set(query["notes"])) for query in store["queries"]]
        return [statistics.mean(right), statistics.mean(bool(reminded(prompt)) for prompt in unrelated)]


def print_quality(folder: Path) -> None:
    sets = {path.stem: json.loads(path.read_text("utf-8")) for path in sorted(folder.glob("*.json"))}
    print("| Set | hit@1 | hit@5 | evidence shown | reminded rightly | reminded needlessly |\n|---" + "|--:" * 5 + "|")
    for name, stores in sets.items():
        # Sets with one prefix, such as xquad-en and xquad-de, are translations and so not unrelated.
        others = [other for key, other in sets.items() if key.partition("-")[0] != name.partition("-")[0]]
        pool = [query["query"] for other in others for store in other for query in store["queries"]]
        unrelated = random.Random(0).sample(pool, min(400, len(pool))) + EVERYDAY
        scores = score_recall(stores) + score_reminders(stores[0], unrelated)
        cells = [f"{score:.3f}" for score in scores]
        if not any(query["evidence"] for store in stores for query in store["queries"]):
            cells[2] = ""
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main(words: list[str]) -> None:
    if len(words) == 2 and words[0] in ("recall", "all"):
        print_quality(Path(words[1]))
        if words[0] == "all":
            print()
            print_times([1000, 10_000])
    elif all(word.isdecimal() for word in words):
        print_times([int(word) for word in words] or [1000, 10_000])
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(sys.argv[1:])
