"""Listings and globs, which show only what the policy plainly allows."""

import re
from collections.abc import Callable, Iterator

from coderuntime import ConfigError, Context
from coderuntime.capabilities.fs.disk import Kind, Tree
from coderuntime.capabilities.fs.paths import Root, join
from coderuntime.capabilities.turns import heed
from coderuntime.matching import compile_glob

_LONGEST_PATTERN = 1000
_MOST_CHOICES = 64
_WILD = re.compile(r"[*?\[]|\{[^{}]*,[^{}]*\}")
_CHOICE = re.compile(r"\{([^{}]*,[^{}]*)\}")


def is_literal(pattern: str) -> bool:
    return not _WILD.search(pattern)


def divide(pattern: str) -> tuple[str, list[str]]:
    """A glob as the path of the folder where it starts, and the segments to match from there."""
    if len(pattern) > _LONGEST_PATTERN:
        raise ValueError(f"A glob can be at most {_LONGEST_PATTERN} characters long.")
    steps = [step for step in pattern.split("/") if step not in ("", ".")]
    fixed = next((n for n, step in enumerate(steps) if not is_literal(step)), len(steps))
    if fixed == len(steps) and steps and steps[-1] != "..":
        fixed -= 1
    if ".." in steps[fixed:]:
        raise ValueError("A glob can't have .. after a wildcard.")
    return "/" * pattern.startswith("/") + "/".join(steps[:fixed]), steps[fixed:]


def _matcher(segment: str) -> Callable[[str], object] | None:
    """None stands for `**`."""
    if segment == "**":
        return None
    choices = [""]
    for position, part in enumerate(_CHOICE.split(segment)):
        choices = [start + end for start in choices for end in (part.split(",") if position % 2 else [part])]
        if len(choices) > _MOST_CHOICES:
            raise ValueError(f"A glob can have at most {_MOST_CHOICES} choices in braces.")
    try:
        globs = [compile_glob(choice) for choice in choices]
    except ConfigError as error:
        raise ValueError(f"In the glob, {error}.") from None
    return globs[0] if len(globs) == 1 else lambda leaf: any(glob(leaf) for glob in globs)


def visible_kind(root: Root, tree: Tree, ctx: Context, name: str, kind: Kind) -> Kind | None:
    """What the entry is or leads to, or None if the snippet may not know of it."""
    if kind == "other" or not root.reachable(name, ctx.protected):
        return None
    if kind == "link":
        try:
            target = root.resolve(name)
            info = tree.info(target)
        except (OSError, ValueError):
            return None
        if info is None or info.kind == "link" or not visible_kind(root, tree, ctx, target, info.kind):
            return None
        kind = info.kind
    return kind if ctx.check("fs.read", name + "/" if kind == "dir" else name) else None


def walk(
    root: Root, tree: Tree, ctx: Context, start: str, segments: list[str], *, links: bool = True
) -> Iterator[tuple[str, Kind]]:
    """The visible names under `start` that match. Linked folders are named but not entered."""
    matchers = [_matcher(segment) for segment in segments]
    done = len(matchers)

    def widen(states: set[int]) -> set[int]:
        for state in range(done - 1):
            if state in states and matchers[state] is None:
                states.add(state + 1)
        return states

    # A state is the number of segments matched so far. Carrying them as a set needs no backtracking.
    folders = [(start, widen({0}))] if segments else []
    while folders:
        folder, states = folders.pop()
        try:
            children = tree.children(folder)
        except OSError:  # Gone, unreadable or swapped for a link since it was listed.
            continue
        for leaf, kind in children.items():
            heed(ctx.cancelled)
            reached: set[int] = set()
            for state in states:
                if (match := matchers[state]) is None:
                    reached.update((state, state + 1))
                elif match(leaf):
                    reached.add(state + 1)
            deeper = widen(reached - {done}) if kind == "dir" else None
            if not (done in reached or deeper) or (kind == "link" and not links):
                continue
            name = join(folder, leaf)
            if shown := visible_kind(root, tree, ctx, name, kind):
                if done in reached:
                    yield name, shown
                if deeper:
                    folders.append((name, deeper))
