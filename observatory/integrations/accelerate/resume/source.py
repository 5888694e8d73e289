"""What the script's source says of the loop that reads a loader. It is only ever a reason to leave a resume alone."""

import ast
import functools
import hashlib
import inspect
import linecache
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from observatory.core.frames import locals_of

# Calls that show a number, and do nothing else with it.
_DISPLAYS = {"print", "log", "debug", "info", "warning", "write", "add_scalar", "set_postfix", "set_description"}


class Line(NamedTuple):
    code: CodeType
    number: int
    source: list[str]  # of its file. Empty if there is none, as with `python -c`.

    @classmethod
    def of(cls, frame: FrameType) -> "Line":
        return cls(frame.f_code, frame.f_lineno, linecache.getlines(frame.f_code.co_filename, frame.f_globals))

    @property
    def identity(self) -> str:
        """It outlasts edits of other lines. A script that calls `next` does so again after StopIteration."""
        above = [line.strip() for line in self.source[self.code.co_firstlineno - 1 : self.number]]
        if not above:
            return f"{self.code.co_name} {self.number - self.code.co_firstlineno}"
        return f"{self.code.co_name} {above[-1]} {1 if 'next(' in above[-1] else above.count(above[-1])}"

    def around(self) -> list[ast.stmt]:
        """The statements that hold it, the innermost first."""
        return sorted((each for each in _statements("".join(self.source)) if _spans(each, self.number)), key=_extent)


def readers(frames: Sequence[FrameType]) -> Sequence[FrameType]:
    """The function that takes the batches, after the generators and comprehensions that pass them on to it."""
    passes_on = (f.f_code.co_flags & inspect.CO_GENERATOR or f.f_code.co_name.endswith("comp>") for f in frames)
    return frames[: next((index for index, passes in enumerate(passes_on, 1) if not passes), len(frames))]


def site_of(frames: Sequence[FrameType]) -> str:
    """Tells the loop that trains from one that only reads the loader. It is a digest, since source may hold secrets."""
    return hashlib.sha256(str([Line.of(frame).identity for frame in readers(frames)]).encode()).hexdigest()[:16]


def epoch_variable(lines: Sequence[Line]) -> str | None:
    """As `counters_in` names it: the target of the `for` around the `for` that reads the loader."""
    loops = [(line, node) for line in lines for node in line.around() if isinstance(node, ast.For | ast.While)]
    if len(loops) < 2 or lines[0].code.co_flags & inspect.CO_GENERATOR or loops[0][1] is not lines[0].around()[0]:
        return None
    line, outer = loops[1]
    target = getattr(outer, "target", None)
    return f"{line.code.co_name}.{target.id}" if isinstance(target, ast.Name) else None


def relies_on_position(frames: Sequence[FrameType]) -> str | None:
    """How the loop may depend on where in the epoch it begins. Skipping batches with `continue` does not."""
    return next(filter(None, map(_reliance, readers(frames))), None)


def _reliance(frame: FrameType) -> str | None:
    line, variables = Line.of(frame), {**frame.f_builtins, **frame.f_globals, **locals_of(frame)}
    if not (around := line.around()):
        may_rely = not {"enumerate", "zip", "next", "cycle", "islice"}.isdisjoint(line.code.co_names)
        return "may count its batches, and its source cannot be read" if may_rely else None
    reading = around[0]
    header = reading.iter if isinstance(reading, ast.For) else reading
    kinds = {_kind(node, variables) for node in ast.walk(header) if isinstance(node, ast.Name | ast.Attribute)}
    if wrapper := next((kind for kind in kinds if kind is zip or kind.__module__ == "itertools"), None):
        return f"reads the loader through {wrapper.__name__}()"
    body = next((node.body for node in around if isinstance(node, ast.For | ast.While)), [])
    nodes = [node for statement in body for node in _effective(statement, variables)]
    if len(_advanced(nodes)) > min(len(_advanced(list(ast.walk(header)))), 1):
        return "takes items from another iterator beside the loader"
    if enumerate in kinds:
        target = reading.target if isinstance(reading, ast.For) else None
        index = target.elts[0] if isinstance(target, ast.Tuple) else None
        if not isinstance(index, ast.Name) or index.id in _read(nodes):
            return "uses the batch index"
    counted = {
        node.target.id for node in nodes if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name)
    }
    keys = _read([inner for node in nodes if isinstance(node, ast.Subscript) for inner in ast.walk(node.slice)])
    from_zero = (type(variables.get(name)) is int and not variables[name] for name in counted & keys)
    return "indexes by its own count of the batches" if any(from_zero) else None


def _kind(node: ast.expr, variables: Mapping[str, Any]) -> type:
    """The class that a name stands for, or that of its value. A progress bar stands for what it wraps."""
    value = _value(node, variables)
    value = inspect.getattr_static(value, "iterable", value)
    return value if issubclass(type(value), type) else type(value)


def _value(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_value(node.value, variables), node.attr, None)
    return variables.get(node.id) if isinstance(node, ast.Name) else None


def _effective(node: ast.AST, variables: Mapping[str, Any]) -> Iterator[ast.AST]:
    """Its nodes, but for those that only skip a batch or show something, and those that a flag turns off."""
    skips = isinstance(node, ast.If) and isinstance(node.body[-1], ast.Continue) and _is_bound(node.test)
    if isinstance(node, ast.If) and (skips or _is_off(node.test, variables)):
        children: Any = node.orelse
    elif _only_shows(node):
        return
    else:
        children = ast.iter_child_nodes(node)
        yield node
    for child in children:
        yield from _effective(child, variables)


def _is_off(test: ast.expr, variables: Mapping[str, Any]) -> bool:
    """As `args.cache_latents` may be."""
    is_flag = isinstance(test, ast.Attribute) and type(_value(test.value, variables)) is Namespace
    return is_flag and _value(test, variables) is False


def _is_bound(test: ast.expr) -> bool:
    """As `step < resume_step` is, and `step % accumulation > 0` is not."""
    if isinstance(test, ast.BoolOp):
        return isinstance(test.op, ast.And) and any(map(_is_bound, test.values))
    if not isinstance(test, ast.Compare) or any(isinstance(node, ast.Mod) for node in ast.walk(test.left)):
        return False
    return isinstance(test.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE)


def _only_shows(node: ast.AST) -> bool:
    if isinstance(node, ast.If):
        return all(map(_only_shows, (*node.body, *node.orelse)))
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and _called(node.value) in _DISPLAYS


def _called(call: ast.Call) -> str | None:
    return getattr(call.func, "id", None) or getattr(call.func, "attr", None)


def _advanced(nodes: Sequence[ast.AST]) -> set[str]:
    """The iterators that `next` is called on."""
    calls = (node for node in nodes if isinstance(node, ast.Call) and _called(node) == "next")
    return {ast.unparse(call.args[0] if call.args else call) for call in calls}


def _read(nodes: Sequence[ast.AST]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def _spans(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _extent(node: ast.stmt) -> tuple[int, int]:
    return (node.end_lineno or node.lineno) - node.lineno, node.col_offset  # a `for` may have its body on its line


@functools.lru_cache(maxsize=8)
def _statements(source: str) -> list[ast.stmt]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    except (SyntaxError, ValueError):
        return []
