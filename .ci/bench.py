#!/usr/bin/env python3
"""Measure cyberbrain.py through its real interfaces, in throw-away homes.

    bench.py                    every table of times
    bench.py store [NOTES ...]  recall, writing and the index, for stores of these sizes (default 1000 10000)
    bench.py commands [NOTES ...]  every command and MCP tool, for the same stores
    bench.py history [DAYS]     50 projects, 5,000 wiki pages and so many days of journal (default three years)
    bench.py hosts              every hook of every host
    bench.py import             a large transcript
    bench.py recall DIR         the quality of recall and reminders on the question sets DIR/*.json
    bench.py all DIR            all of these

PRODUCT names another copy of the script to measure.

A time is a median, divided by the median of `python3 -IS -c pass` taken in turns with it. What fails is marked in its
table and explained on stderr, and the exit status is then 1. A question set is a list of
{"notes": {name: markdown}, "queries": [{"query", "notes", "evidence", "also"}]}; other files in DIR are skipped.
"""

import itertools
import json
import math
import os
import random
import re
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

SCRIPT = Path(os.getenv("PRODUCT") or Path(__file__).resolve().parent.parent / "cyberbrain.py").resolve()
PYTHON = os.path.realpath(sys.executable)
CITATION = r"r[0-4]-[0-9a-f]{12}"
DAY = 86_400
# A model that answers at once, so that only the script's own share of a compile is timed.
MODEL = r"""#!/bin/sh
source=$(grep -o '^\[r4-[0-9a-f]\{12\}\]' | tail -n 1 | tr -d '[]')
page='{"name":"new","title":"New","add":[{"section":"Facts","text":"Fact %s holds.","sources":["%s"]}]}'
printf "{\"is_error\":false,\"result\":\"\",\"structured_output\":{\"pages\":[$page]}}" $$ $source
"""
# Prints the peak memory of the command that it is given, in MB.
PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))"""
UNIT = "The unit, in ms"

Json = dict[str, Any]
Row = tuple[str, float]
Work = Callable[[int], object]  # It is given the number of the run.
failures: list[str] = []


class Failure(Exception):
    """The script refused or answered wrongly, so its time would mean nothing."""


# ── Measuring ─────────────────────────────────────────────────────────────────────────────────────


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def time_unit() -> float:
    bare_start = partial(subprocess.run, [PYTHON, "-IS", "-c", "pass"], input=b"", capture_output=True, env={})
    return seconds(bare_start)


def unit_in_ms() -> float:
    return 1000 * statistics.median(time_unit() for _ in range(21))


def ratios(work: Work, runs: int, before: Work | None = None) -> list[float]:
    """Return the times of some runs in units, shortest first."""
    times: list[float] = []
    units: list[float] = []
    try:
        for number in range(runs):
            if before:
                before(number)
            times.append(seconds(work, number))
            units += [time_unit() for _ in range(math.ceil(11 / runs))]
    except Failure as failure:
        failures.append(str(failure))
        return [math.nan]
    return sorted(taken / statistics.median(units) for taken in times)


def ratio(work: Work, runs: int = 15, before: Work | None = None) -> float:
    return statistics.median(ratios(work, runs, before))


def median_and_tail(name: str, work: Work, runs: int) -> Iterator[Row]:
    found = ratios(work, runs)
    yield name, statistics.median(found)
    yield f"{name}, 90th percentile", found[len(found) * 9 // 10]


def expect(wanted: str, reply: str) -> None:
    if wanted not in reply:
        raise Failure(f"expected {wanted!r} in {reply[:200]!r}")


def format_figure(figure: float | None) -> str:
    if figure is None:
        return ""
    if math.isnan(figure):
        return "failed"
    return f"{figure:.{2 if figure < 2 else 1 if figure < 20 else 0}f}"


def print_table(title: str, columns: dict[str, dict[str, float]]) -> None:
    print(f"| {title} | {' | '.join(columns)} |")
    print("|---" + "|--:" * len(columns) + "|")
    for name in dict.fromkeys(itertools.chain(*columns.values())):
        cells = [format_figure(column.get(name)) for column in columns.values()]
        print(f"| {name} | {' | '.join(cells)} |")
    print(flush=True)


def collect(rows: Iterable[Row]) -> dict[str, float]:
    """Return a table's column, as far as it can be measured."""
    column = {UNIT: unit_in_ms()}
    try:
        for name, figure in rows:
            column[name] = figure
    except Failure as failure:
        failures.append(str(failure))
        column["The remaining rows"] = math.nan
    return column


# ── A machine ─────────────────────────────────────────────────────────────────────────────────────


def put(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from strings_in(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from strings_in(item)


def tool_request(tool: str, arguments: Json) -> str:
    params = {"name": tool, "arguments": arguments}
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}) + "\n"


class Machine:
    """A throw-away home with the script installed for one host, and one project."""

    def __init__(self, home: Path, host: str, init_options: Sequence[str]) -> None:
        self.home = home
        self.host = host
        self.script = str(home / ".local/bin/cbl")
        self.project = home / "shop"
        self.notes = self.project / ".cyberbrain/notes"
        self.vault = home / ".local/share/second-brain"
        self.env = {"HOME": str(home), "PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "SB_CLAUDE_CMD": str(home / "model")}
        put(home / "model", MODEL)
        (home / "model").chmod(0o755)
        self.run("git", "init", "-q", "--bare", "remote.git", cwd=home)
        self.run(PYTHON, str(SCRIPT), "install", "--host", host, cwd=home)
        self.init_options = [option.replace("~", str(home)) for option in init_options]
        self.add_project("shop")
        settings = [json.loads(path.read_text()) for path in home.glob(f".{host}/**/*.json")]
        self.hook_lines = {}
        for text in strings_in(settings):
            event = re.search(r" hook ([a-z-]+)", text)
            if event:
                self.hook_lines[event[1]] = text

    def add_project(self, name: str) -> Path:
        self.run("git", "init", "-q", name, cwd=self.home)
        self.run(self.script, "init", *self.init_options, cwd=self.home / name)
        return self.home / name

    def run(self, *argv: str, stdin: str = "", cwd: Path | None = None) -> str:
        done = subprocess.run(argv, cwd=cwd or self.project, env=self.env, input=stdin.encode(), capture_output=True)
        if done.returncode:
            raise Failure(f"{' '.join(argv)[-200:]}: {(done.stderr or done.stdout).decode()[-300:].strip()}")
        return done.stdout.decode()

    def cbl(self, *words: str, stdin: str = "") -> str:
        return self.run(self.script, *words, stdin=stdin)

    def peak_mb(self, *words: str, stdin: str = "") -> float:
        return float(self.run(PYTHON, "-IS", "-c", PEAK, self.script, *words, stdin=stdin))

    def time_command(self, *words: str, runs: int = 9, before: Work | None = None) -> float:
        """Time a command. In its words, # stands for the number of the run."""
        return ratio(lambda n: self.cbl(*(word.replace("#", str(n)) for word in words)), runs, before)

    def payload(self, session: str, fields: Json) -> str:
        return json.dumps({"session_id": session, "cwd": str(self.project)} | fields)

    def send(self, event: str, payload: str) -> str:
        """Run a hook as its host does: the installed line through a shell, or from OpenCode's plugin the script."""
        if self.host == "opencode":
            return self.cbl("hook", event, "--host", self.host, stdin=payload)
        return self.run("/bin/sh", "-c", self.hook_lines[event], stdin=payload)

    def hook(self, event: str, session: str = "s", **fields: object) -> str:
        return self.send(event, self.payload(session, fields))

    def journal_of_today(self) -> str:
        return "".join(path.read_text() for path in self.vault.glob(time.strftime("raw/shop/%Y-%m-%d*.md")))

    @contextmanager
    def server(self) -> Iterator[Callable[..., str]]:
        pipe = subprocess.PIPE
        with subprocess.Popen([self.script, "mcp"], cwd=self.project, env=self.env, stdin=pipe, stdout=pipe) as process:

            def call(tool: str, /, **arguments: object) -> str:
                assert process.stdin and process.stdout
                process.stdin.write(tool_request(tool, arguments).encode())
                process.stdin.flush()
                reply = json.loads(process.stdout.readline() or "{}")
                if "result" not in reply or reply["result"].get("isError"):
                    raise Failure(f"MCP {tool}: {str(reply)[:300]}")
                return str(reply["result"]["content"][0]["text"])

            yield call


@contextmanager
def machine(host: str = "claude", init_options: Sequence[str] = ()) -> Iterator[Machine]:
    with tempfile.TemporaryDirectory(prefix="cbl-bench-", ignore_cleanup_errors=True) as home:
        yield Machine(Path(home).resolve(), host, init_options)


# ── Text to fill it with ──────────────────────────────────────────────────────────────────────────


@cache
def sentences() -> list[str]:
    """Return real technical prose that every machine has: the docstrings of the standard library."""
    library = Path(sysconfig.get_path("stdlib"))
    found = []
    for path in sorted([*library.glob("*.py"), *library.glob("[!st]*/*.py")]):
        for docstring in re.findall(r'(?s)"""(.*?)"""', path.read_text("utf-8", "replace")):
            found += re.findall(r"[A-Z][^.]{40,200}\.(?= |$)", " ".join(docstring.split()))
    return [sentence for sentence in found if not re.search("(?i)passw|token|secret|cookie|<!--", sentence)]


def prose(chance: random.Random, size: int) -> str:
    """Return paragraphs of at least a size, on one subject: their sentences come from neighbouring docstrings."""
    pool = sentences()
    start = chance.randrange(len(pool))
    text = ""
    while len(text) < size:
        text += " ".join(pool[(start + chance.randrange(300)) % len(pool)] for _ in range(3)) + "\n\n"
    return text


def make_questions(chance: random.Random, pool: Sequence[str], count: int = 51) -> list[str]:
    return ["why " + " ".join(chance.choice(pool).split()[1:10]) + "?" for _ in range(count)]


def fill_notes(box: Machine, bodies: Iterable[str]) -> None:
    times = "created: 2026-12-01T09:12:03Z\nupdated: 2026-12-01T09:12:03Z\n"
    for number, body in enumerate(bodies):
        header = f"id: {number:026}\nname: note-{number}\nring: 2\nkind: knowledge\n{times}"
        put(box.notes / f"r2/note-{number}.md", f"---\n{header}---\n\n{body}")


def fill_rules_and_brain(box: Machine, chance: random.Random) -> None:
    for number in range(5):
        put(box.notes / f"r0/rule-{number}.md", prose(chance, 200))
    for name in ("MEMORY", "LEARNINGS"):
        entries = (f"## 2026-01-01 — {name} {number}\n{prose(chance, 1)}" for number in range(55))
        put(box.home / f"brain/{name}.md", "".join(entries))


def turn_records(chance: random.Random, session: str, moment: float, output: int = 0) -> Iterator[Json]:
    """Yield a turn as Claude Code records it. `output` is the size of each tool's result."""
    calls = [
        ("Read", {"file_path": f"src/module_{chance.randrange(200)}.py"}),
        ("Grep", {"pattern": f"case_{chance.randrange(200)}"}),
        ("Edit", {"file_path": f"src/module_{chance.randrange(200)}.py"}),
        ("Bash", {"command": f"pytest -k case_{chance.randrange(200)}"}),
    ]
    messages: list[tuple[str, object]] = [("user", chance.choice(sentences()))]
    for name, arguments in calls:
        key = f"{moment:.0f}-{name}"
        messages.append(("assistant", [{"type": "tool_use", "id": key, "name": name, "input": arguments}]))
        messages.append(("user", [{"type": "tool_result", "tool_use_id": key, "content": prose(chance, output)}]))
    messages.append(("assistant", [{"type": "text", "text": prose(chance, 400)}]))
    stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))
    for number, (role, content) in enumerate(messages):
        place = {"sessionId": session, "uuid": f"{session}-{moment:.0f}-{number}", "gitBranch": "main"}
        yield {"type": role, "timestamp": stamp, "message": {"role": role, "content": content}} | place


def fill_journal(box: Machine, chance: random.Random, project: Path, days: int) -> None:
    """Import a session of 20 turns for each of the last days, and record them as compiled."""
    past = box.home / "past" / project.name
    for day in range(1, days + 1):
        session = f"{project.name}-{day}"
        start = time.time() - day * DAY - 3600
        records = itertools.chain(*(turn_records(chance, session, start + 60 * turn) for turn in range(20)))
        put(past / f"{session}.jsonl", "".join(json.dumps(record) + "\n" for record in records))
    box.run(box.script, "import", str(past), cwd=project)
    lines = []
    for path in sorted(box.vault.glob(f"raw/{project.name}/*.md")):
        lines.append("- " + " ".join(re.findall(CITATION, path.read_text())) + "\n")
    put(box.vault / f".cbl/ledgers/{project.name}/compiled.md", "".join(lines))


def fill_wiki(box: Machine, chance: random.Random, name: str, pages: int) -> None:
    links = []
    for path in sorted(box.vault.glob(f"raw/{name}/*.md")):
        for citation in re.findall(CITATION, path.read_text()):
            links.append(f"[{citation}](../../raw/{name}/{path.name}#^{citation})")
    if not links:
        raise Failure(f"the import gave {name} no journal entry with a citation")
    for number in range(pages):
        claims = "".join(f"- {sentence} ({chance.choice(links)})\n" for sentence in chance.sample(sentences(), 8))
        section = chance.choice(["Decisions", "How-to", "Pitfalls", "Conventions", "Open"])
        text = f"# Page {number}\n\n{chance.choice(sentences())}\n\n## {section}\n\n{claims}"
        put(box.vault / f"wiki/{name}/page-{number}.md", text)


# ── Times ─────────────────────────────────────────────────────────────────────────────────────────

TOOL_CALL: Json = {"tool_name": "Bash", "tool_input": {"command": "pytest -q tests/test_upload.py"}}
PROMPT = "The upload test fails when two workers refresh the token at once. Find out why, and fix it."
HANDSHAKE = [
    {"id": 0, "method": "initialize", "params": {"protocolVersion": "2025-11-25", "capabilities": {}}},
    {"id": 1, "method": "tools/list"},
]


@contextmanager
def stocked_machine(chance: random.Random, notes: int) -> Iterator[Machine]:
    with machine() as box:
        fill_notes(box, (prose(chance, 1250) for _ in range(notes)))
        fill_rules_and_brain(box, chance)
        box.cbl("scan")
        yield box


def time_warm_recall(box: Machine, chance: random.Random) -> Iterator[Row]:
    questions = make_questions(chance, sentences())
    words = [chance.choice(re.findall("[a-z]{5,}", question) or ["value"]) for question in questions]
    synonyms = [" ".join(chance.sample(words, 8)) for _ in questions]
    with box.server() as call:
        for word in words[:3]:
            call("recall", query=word + " value")
        yield from median_and_tail("Warm MCP recall, one word", lambda n: call("recall", query=words[n]), 51)
        yield from median_and_tail("Warm MCP recall, a question", lambda n: call("recall", query=questions[n]), 51)
        widened = ratio(lambda n: call("recall", query=questions[n], also=synonyms[n]), 51)
        yield "Warm MCP recall, a question with `also`", widened
    requests = "".join(tool_request("recall", {"query": question}) for question in questions)
    yield "MCP server, peak MB", box.peak_mb("mcp", stdin=requests)


def time_writing(box: Machine, chance: random.Random) -> Iterator[Row]:
    bodies = [prose(chance, 1250) for _ in range(21)]
    with box.server() as call:

        def write_and_find(number: int) -> None:
            call("write", name=f"fresh-{number}", body=f"Wombat{number}x. {bodies[number]}")
            expect(f"fresh-{number}", call("recall", query=f"wombat{number}x"))

        call("recall", query="value")
        yield "MCP write, durable", ratio(lambda n: call("write", name=f"new-{n}", body=bodies[n]), 21)
        call("recall", query="value")
        yield "Write, then find it", ratio(write_and_find, 21)


def time_repeated_paragraphs(chance: random.Random, notes: int) -> Iterator[Row]:
    """Each note has one paragraph of its own, and three from a small stock, as templates and copies give."""
    stock = [prose(chance, 1) for _ in range(60)]
    questions = make_questions(chance, stock, 26) + make_questions(chance, sentences(), 25)
    with machine() as box:
        fill_notes(box, (prose(chance, 1) + "".join(chance.sample(stock, 3)) for _ in range(notes)))
        with box.server() as call:
            call("recall", query="value")
            name = "Warm MCP recall, repeated paragraphs"
            yield from median_and_tail(name, lambda n: call("recall", query=questions[n]), 51)


def time_store(notes: int) -> Iterator[Row]:
    chance = random.Random(notes)
    with stocked_machine(chance, notes) as box:
        yield "Full index", box.time_command("scan", "--full", runs=3 if notes < 5000 else 1)
        yield "Full index, peak MB", box.peak_mb("scan", "--full")
        yield "Index on disk, MB", sum(path.stat().st_size for path in box.notes.parent.glob("cyberbrain.db*")) / 1e6
        yield from time_warm_recall(box, chance)
        yield from time_writing(box, chance)
        yield "Session start", ratio(lambda n: box.hook("session-start", f"s{n}", source="startup"))
        yield "Capture hook", ratio(lambda _: box.hook("post-tool-use", **TOOL_CALL), 21)
        handshake = "".join(json.dumps({"jsonrpc": "2.0"} | message) + "\n" for message in HANDSHAKE)
        yield "MCP ready", ratio(lambda _: expect("recall_id", box.cbl("mcp", stdin=handshake)))
    yield from time_repeated_paragraphs(chance, notes)


def time_tools(box: Machine) -> Iterator[Row]:
    with box.server() as call:
        citation = re.findall(CITATION, call("recall", query="value"))[0]
        for number in range(9):
            call("write", name=f"mcp-{number}", body="A fact.")
        yield "MCP recall_id, a citation", ratio(lambda _: call("recall_id", citation=citation), 9)
        yield "MCP recall_id, a name", ratio(lambda n: call("recall_id", citation=f"note-{n}"), 9)
        yield "MCP recall, a slip of the keyboard", ratio(lambda _: call("recall", query="dictionray"), 9)
        yield "MCP log", ratio(lambda _: call("log"), 9)
        yield "MCP remember", ratio(lambda n: call("remember", text=f"Other fact {n} holds."), 9)
        yield "MCP forget", ratio(lambda n: call("forget", target=f"mcp-{n}"), 9)
        yield "MCP status", ratio(lambda _: call("status"), 5)


def time_reminders(box: Machine, questions: Sequence[str]) -> Iterator[Row]:
    box.cbl("install", "--host", box.host, "--reminders")
    yield "Prompt hook with reminders", ratio(lambda n: box.hook("user-prompt-submit", prompt=questions[n]))
    failed = ratio(lambda n: box.hook("post-tool-use-failure", error=questions[n + 15], **TOOL_CALL))
    yield "Failure hook with reminders", failed
    read = ratio(lambda n: box.hook("post-tool-use", tool_name="Read", tool_input={"file_path": f"src/{n}.py"}))
    yield "Tool hook with reminders", read
    box.cbl("install", "--host", box.host, "--no-reminders")


def time_commands(notes: int) -> Iterator[Row]:
    chance = random.Random(notes)
    questions = make_questions(chance, sentences())
    with stocked_machine(chance, notes) as box:
        fill_journal(box, chance, box.project, 10)
        box.cbl("scan")
        yield "`recall`, a question", ratio(lambda n: box.cbl("recall", questions[n]))
        yield "`write`", box.time_command("write", "--name", "cli-#", "--body", "A fact.")
        yield "`remember`", box.time_command("remember", "Fact # holds.")
        for line in ("show cli-#", "move cli-# --ring 3", "forget cli-#", "restore cli-#", "forget cli-# --purge"):
            yield f"`{line.replace('cli-#', 'NAME')}`", box.time_command(*line.split(), runs=5)
        quick = "--help, completion bash, context, log, scan, status, projects, capture on, init, install --host claude"
        for line in quick.split(", "):
            yield f"`{line}`", box.time_command(*line.split(), runs=5)
        for line in ("list", "doctor", "hygiene", "import --dry-run", "view --out ../view.html", "demo"):
            yield f"`{line.partition(' --out')[0]}`", box.time_command(*line.split(), runs=1 if notes > 5000 else 3)
        yield from time_tools(box)
        yield from time_reminders(box, questions)


def begin_turn(box: Machine, session: str) -> None:
    box.hook("user-prompt-submit", session, prompt=f"{PROMPT} ({time.time()})")
    box.hook("post-tool-use", session, **TOOL_CALL)


def end_turn(box: Machine, session: str) -> None:
    answer = prose(random.Random(session), 800)
    box.hook("stop", session, **{"prompt_response" if box.host == "gemini" else "last_assistant_message": answer})


def time_stop(box: Machine, runs: int = 15) -> list[float]:
    return ratios(lambda n: end_turn(box, f"turn-{n}"), runs, before=lambda n: begin_turn(box, f"turn-{n}"))


def time_stop_during_sync(box: Machine) -> Iterator[Row]:
    with ThreadPoolExecutor() as pool:
        stops = pool.submit(time_stop, box)
        while not stops.done():
            box.cbl("sync")
    yield "`stop` during a sync", statistics.median(stops.result())
    yield "`stop` during a sync, worst of 15", stops.result()[-1]


def time_looking_back(box: Machine, chance: random.Random) -> Iterator[Row]:
    questions = make_questions(chance, sentences())
    yield "Session start", ratio(lambda n: box.hook("session-start", f"s{n}", source="startup"))
    box.cbl("install", "--host", box.host, "--briefing")
    yield "Session start with the briefing", ratio(lambda n: box.hook("session-start", f"b{n}", source="startup"))
    box.cbl("install", "--host", box.host, "--no-briefing")
    yield "`log`", box.time_command("log")
    yield "`log --since 2w`", box.time_command("log", "--since", "2w")
    yield "`log --file PATH`", box.time_command("log", "--file", "src/module_#.py", runs=5)
    yield "`recall`, a question", ratio(lambda n: box.cbl("recall", questions[n]), 9)
    yield "`recall`, about last week", box.time_command("recall", "what did we do last week?")
    yield from time_warm_recall(box, chance)
    yield "`status`", box.time_command("status", runs=5)


def time_upkeep(box: Machine) -> Iterator[Row]:
    def capture_two_turns(number: int) -> None:
        for _ in range(2):
            begin_turn(box, f"new-{number}")
            end_turn(box, f"new-{number}")
        box.hook("session-end", f"new-{number}")

    def remember(number: int) -> None:
        box.cbl("remember", f"The wombat{number} likes tea.", "--title", f"Wombat {number}")
        box.cbl("recall", "wombat")

    def purge_and_recall(number: int) -> None:
        box.cbl("forget", f"Wombat {number}", "--purge")
        box.cbl("recall", "wombat")

    yield "`sync` with nothing new", box.time_command("sync", runs=5)
    yield "`compile` of two entries, without the model", box.time_command("compile", runs=3, before=capture_two_turns)
    expect("new.md", " ".join(os.listdir(box.vault / "wiki/shop")))
    hits = json.loads(box.cbl("recall", "return value object file", "--ring", "3", "-n", "20", "--json"))["hits"]
    claims = [hit["citation"] for hit in hits if hit["text"].startswith("- ") or "r4-" in hit["text"]] or [
        hit["citation"] for hit in hits
    ]
    yield "`forget` of a claim", ratio(lambda n: box.cbl("forget", claims[n]), 5)
    yield "Purge of a brain entry, with the next recall", ratio(purge_and_recall, 3, before=remember)
    yield "`stop`", statistics.median(time_stop(box))
    yield from time_stop_during_sync(box)
    yield "`hygiene`", box.time_command("hygiene", runs=1)
    yield "`doctor`", box.time_command("doctor", runs=1)


def time_history(days: int) -> Iterator[Row]:
    """The measured project has the long journal. Each of the 50 has 100 wiki pages."""
    chance = random.Random(days)
    with machine(init_options=["--remote", "~/remote.git"]) as box:
        fill_rules_and_brain(box, chance)
        for project in [box.project, *(box.add_project(f"project-{number}") for number in range(49))]:
            fill_journal(box, chance, project, days if project == box.project else 2)
            fill_wiki(box, chance, project.name, 100)
        yield "The first `sync`", box.time_command("sync", runs=1)
        yield "Full index", box.time_command("scan", "--full", runs=1)
        yield from time_looking_back(box, chance)
        yield from time_upkeep(box)
        fill_notes(box, (prose(chance, 1250) for _ in range(days * 10_000 // 1095)))
        box.cbl("scan")
        page = box.home / "view.html"
        yield "`view`, with 10,000 notes for three years", box.time_command("view", "--out", str(page), runs=1)
        yield "`view`, MB", page.stat().st_size / 1e6 if page.exists() else math.nan


def time_host(host: str) -> Iterator[Row]:
    with machine(host) as box:
        box.env["SB_DAILY_CALLS"] = "0"  # No client that happens to be installed may be called.
        fill_rules_and_brain(box, random.Random(0))
        box.cbl("scan")
        large = box.payload("s", TOOL_CALL | {"tool_response": {"stdout": "a line of output\n" * 300_000}})
        fields: dict[str, Json] = {
            "session-start": {"source": "startup"},
            "subagent-start": {},
            "user-prompt-submit": {"prompt": PROMPT},
            "post-tool-use": TOOL_CALL,
            "post-tool-use-failure": TOOL_CALL | {"error": "Exit code 1\nFileExistsError: upload.tmp"},
        }
        for event in fields:
            if event in box.hook_lines or (host == "opencode" and event != "subagent-start"):
                send = partial(box.send, event, box.payload("s", fields[event]))
                yield f"`{event}`", ratio(lambda _: send())  # noqa: B023
        yield "`post-tool-use`, 5 MB", ratio(lambda _: box.send("post-tool-use", large), 5)
        yield "`stop`", statistics.median(time_stop(box))
        expect("test_upload.py", box.journal_of_today())
        yield "`session-end`", ratio(lambda n: box.hook("session-end", f"turn-{n}"))


def time_import(turns: int = 2000) -> Iterator[Row]:
    """As in Claude Code's files, a sixth of the bytes is conversation."""
    chance = random.Random(turns)
    usage = {f"field_{number}": {"tokens": number} for number in range(20)}
    with machine() as box:
        path = box.home / "past.jsonl"
        with path.open("w") as file:
            for turn in range(turns):
                for record in turn_records(chance, f"s{turn // 20}", 1_700_000_000 + 900 * turn, output=1000):
                    print(json.dumps(record | {"usage": usage}), file=file)
                    print(json.dumps({"type": "api-request", "body": [prose(chance, 1000), usage] * 3}), file=file)
        parse = "import json, sys\nfor line in open(sys.argv[1], 'rb'): json.loads(line)"
        parsing = seconds(box.run, PYTHON, "-IS", "-c", parse, str(path))
        yield "MB read", path.stat().st_size / 1e6
        start = time.perf_counter()
        peak = box.peak_mb("import", str(path))
        yield "Time over that of `json.loads`", (time.perf_counter() - start) / parsing
        yield "Peak MB", peak
        yield "Time of a second import, likewise", seconds(box.cbl, "import", str(path)) / parsing


# ── Quality ───────────────────────────────────────────────────────────────────────────────────────

EVERYDAY = ["yes", "continue", "run the tests again", "commit and push", "why did that fail?", "looks good, thanks"]
QUALITY_COLUMNS = (
    "hit@1",
    "hit@5",
    "evidence shown",
    "hit@1 with `also`",
    "hit@5 with `also`",
    "reminded rightly",
    "reminded needlessly",
)


@contextmanager
def machine_with(store: Json) -> Iterator[Machine]:
    with machine() as box:
        for name, text in store["notes"].items():
            put(box.notes / "r2" / f"{name}.md", text)
        yield box


def names_in(reply: str) -> list[str]:
    return list(dict.fromkeys(re.findall(rf"(?m)^{CITATION} ([\w.-]*\w)", reply)))


def score_recall(stores: list[Json]) -> dict[str, list[bool]]:
    marks: dict[str, list[bool]] = {column: [] for column in QUALITY_COLUMNS}
    for store in stores:
        with machine_with(store) as box, box.server() as call:
            for query in store["queries"]:
                replies = {"": call("recall", query=query["query"])}
                if query.get("also"):
                    replies[" with `also`"] = call("recall", query=query["query"], also=query["also"])
                for (suffix, reply), count in itertools.product(replies.items(), (1, 5)):
                    marks[f"hit@{count}{suffix}"].append(bool(set(names_in(reply)[:count]) & set(query["notes"])))
                if query["evidence"]:
                    marks["evidence shown"].append(any(evidence in replies[""] for evidence in query["evidence"]))
    return marks


def sample(items: list[Any], most: int) -> list[Any]:
    return random.Random(0).sample(items, min(most, len(items)))


def score_reminders(store: Json, unrelated: list[str]) -> dict[str, list[bool]]:
    """Mark whether a store's own question brings its note, and whether an unrelated prompt brings any."""
    sessions = map(str, itertools.count())
    with machine_with(store) as box:
        box.cbl("install", "--host", box.host, "--reminders")
        box.cbl("scan")

        def reminded(prompt: str) -> set[str]:
            output = json.loads(box.hook("user-prompt-submit", next(sessions), prompt=prompt) or "{}")
            return set(names_in(output.get("hookSpecificOutput", {}).get("additionalContext", "")))

        right = [bool(reminded(query["query"]) & set(query["notes"])) for query in sample(store["queries"], 80)]
        return {"reminded rightly": right, "reminded needlessly": [bool(reminded(prompt)) for prompt in unrelated]}


def print_quality(folder: Path) -> None:
    files = {path.stem: json.loads(path.read_text("utf-8")) for path in sorted(folder.glob("*.json"))}
    sets = {name: stores for name, stores in files.items() if isinstance(stores, list)}
    print(f"| Set | {' | '.join(QUALITY_COLUMNS)} |")
    print("|---" + "|--:" * len(QUALITY_COLUMNS) + "|")
    for name, stores in sets.items():
        prompts = []
        for other, other_stores in sets.items():
            # Sets with one prefix, such as xquad-en and xquad-de, are translations and so not unrelated.
            if other.partition("-")[0] != name.partition("-")[0]:
                prompts += [query["query"] for store in other_stores for query in store["queries"]]
        marks = score_recall(stores) | score_reminders(stores[0], sample(prompts, 150) + EVERYDAY)
        cells = [f"{statistics.mean(column):.3f}" if column else "" for column in marks.values()]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print()


# ── The program ───────────────────────────────────────────────────────────────────────────────────

HOSTS = ("claude", "codex", "opencode", "gemini", "copilot", "qwen")
TABLES = ("store", "history", "commands", "hosts", "import")


def print_times(table: str, numbers: list[int]) -> None:
    if table == "history":
        columns = {f"{days:,} days": time_history(days) for days in numbers or [1095]}
    elif table == "hosts":
        columns = {host: time_host(host) for host in HOSTS}
    elif table == "import":
        columns = {"2,000 turns": time_import()}
    else:
        measure = time_store if table == "store" else time_commands
        columns = {f"{notes:,} notes": measure(notes) for notes in numbers or [1000, 10_000]}
    print_table(table.title(), {name: collect(rows) for name, rows in columns.items()})


def main(words: list[str]) -> None:
    if len(words) == 2 and words[0] in ("recall", "all"):
        print_quality(Path(words[1]))
        tables = TABLES if words[0] == "all" else ()
        for table in tables:
            print_times(table, [])
    elif not words:
        for table in TABLES:
            print_times(table, [])
    elif words[0] in TABLES and all(word.isdecimal() for word in words[1:]):
        print_times(words[0], [int(word) for word in words[1:]])
    else:
        sys.exit(__doc__)
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main(sys.argv[1:])
