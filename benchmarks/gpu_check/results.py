"""The one file of results. It is rewritten as they come, so a check that is cut short leaves what it had."""

import collections
import json
import re

MET, MISSED, FAILED, NOT_RUN, REHEARSED, RUNNING = "met", "missed", "failed", "not run", "rehearsed", "running"
OUT_OF_TIME = "out of time"
_REHEARSAL = """# A rehearsal: this is no GPU result

It ran on the simulated device, at small sizes. It shows that the check's code runs, and nothing about any GPU."""


def tell(lines, name, status, detail="", trace=""):
    """For a worker. The last line about a name counts."""
    with open(lines, "a", encoding="utf-8") as file:
        file.write(json.dumps([name, status, detail, trace]) + "\n")


def _cell(text):
    return re.sub(r"\s+", " ", str(text)).replace("|", "\\|")[:300]


class Results:
    def __init__(self, path, groups, is_rehearsal):
        self.path, self.is_rehearsal, self.facts, self.seconds = path, is_rehearsal, {}, {}
        self.rows = {group.name: {} for group in groups}  # by group and name: status, detail, trace
        self.waiting = "The check had not come to it."

    def read(self, group, lines):
        for line in lines.read_text(encoding="utf-8").split("\n")[:-1]:  # the last may be half written
            self.note(group, *json.loads(line))

    def note(self, group, name, status, detail="", trace=""):
        self.rows[group.name][name] = (REHEARSED if self.is_rehearsal and status == MET else status, detail, trace)

    def of(self, group_name):
        return self.rows[group_name] or {"The whole group": (NOT_RUN, self.waiting, "")}

    def counts(self, *group_names):
        return collections.Counter(row[0] for name in group_names or self.rows for row in self.of(name).values())

    def has_passed(self):
        found = self.counts().keys()
        return bool(found & {MET, REHEARSED}) and found <= {MET, REHEARSED, NOT_RUN}

    def tally(self, *group_names):
        return ", ".join(f"{count} {status}" for status, count in sorted(self.counts(*group_names).items()))

    def write(self):
        text = [_REHEARSAL if self.is_rehearsal else "# GPU check", "", f"In all: {self.tally()}."]
        text += ["", "| Machine | |", "| --- | --- |", *(f"| {k} | {_cell(v)} |" for k, v in self.facts.items())]
        for group in self.rows:
            took = f", in {self.seconds[group]:.0f} s" if group in self.seconds else ""
            text += ["", f"## {group}", "", f"{self.tally(group)}{took}.", "", "| Target | Result | Detail |"]
            text.append("| --- | --- | --- |")
            rows = self.of(group).items()
            text += [f"| {_cell(name)} | {status} | {_cell(detail)} |" for name, (status, detail, _) in rows]
            text += [f"\n{name}:\n\n````text\n{trace[-20_000:]}\n````" for name, (_, _, trace) in rows if trace]
        part = self.path.with_name(f"{self.path.name}.part")
        part.write_text("\n".join(text) + "\n", encoding="utf-8")
        part.replace(self.path)
