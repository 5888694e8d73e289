"""The file by which `observatory profile` asks one rank of a live run for a trace."""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

MOST_STEPS = 100


class ProfileRequest(NamedTuple):
    id: int  # which the answer, a finding, repeats
    steps: int

    def write(self, path: Path) -> None:
        (partial := path.with_suffix(f".{self.id}")).write_text(json.dumps(self))
        partial.replace(path)

    @classmethod
    def take(cls, path: Path) -> "ProfileRequest | None":
        if os.path.isfile(path):
            with contextlib.suppress(OSError, ValueError, TypeError, OverflowError, RecursionError):
                with open(path, "rb") as file:
                    text = file.read(100)
                path.unlink()
                number, steps = map(int, json.loads(text))
                return cls(number, min(max(steps, 1), MOST_STEPS))
        return None


def request_file(folder: Path, rank: int) -> Path:
    return folder / f"profile-rank-{rank}.request"
