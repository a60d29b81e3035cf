"""The text that tells a model how to act, and what it may call."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from coderuntime.authoring import skills
from coderuntime.authoring.stubs import write_stub
from coderuntime.core.binding.action import Action
from coderuntime.text import visible
from coderuntime.worker import areas
from coderuntime.worker.allowlist import NEED_NATIVE

Menu = Mapping[str, tuple[str, Sequence[Action]]]

_INTRODUCTION = (
    "Your Python runs in a sandbox. Variables last between runs. You see what you print and the last "
    "expression. The standard library works, but only `caps` reaches outside. Do all the steps you can in "
    "one snippet, and print only what you need.\n"
    "`caps.x.y(...)` returns plain data: records are dicts, and `?` marks an optional key. "
    "`caps.x.y.map(items)` makes many calls at once. A call may raise PermissionDenied, InvalidCall or "
    "CapabilityError."
)
_PACKAGES_FILES = " They open files by path as usual. /tmp is private scratch space."
_COPIED_FILES = " Parquet, Feather and database files can't be opened here. /tmp is private scratch space."
_DRAWING = {"PIL", "matplotlib", "seaborn"}
_SEARCH = 'Not all is shown. Run help(caps, "words") to search the actions, or help(caps.x) for signatures.'
# A menu too long to show is searched, not read, so filling the space would cost tokens on every turn for
# nothing. At this share of the default, the prompt for any menu is under twice that for a dozen actions.
_OVERVIEW_SHARE = 0.23
_OVERVIEW_LEAST = 1400
_LONG_RESULT, _FEW = 100, 20


def describe(
    menu: Menu,
    *,
    imports: Sequence[str] = (),
    native: bool = True,
    timezone: str | None = None,
    max_chars: int = 6000,
) -> str:
    """Whole stubs if they fit in `max_chars`, else their first lines, else a short overview."""
    offered = {
        name: (visible(" ".join(about.split())), sorted(actions, key=lambda action: action.name))
        for name, (about, actions) in sorted(menu.items())
        if actions
    }
    head = _INTRODUCTION
    if "fs" in offered:
        head += " open() and pathlib go through caps.fs."
    if usable := {name for name in imports if native or name.partition(".")[0] not in NEED_NATIVE}:
        head += f" You can also import {', '.join(sorted(usable))}."
        if "fs" in offered:
            head += _PACKAGES_FILES if native else _COPIED_FILES
    if timezone:
        head += f" Local time, as in datetime.now(), is the user's: {timezone}."
    if drawing := {name.partition(".")[0] for name in imports} & _DRAWING:
        head += " You see the images that you show with "
        head += "display(image)." if drawing == {"PIL"} else "plt.show() or display(figure)."
    if listing := menu.get(skills.NAME, ("", ()))[0]:
        head += f"\n\n{_skills(listing, max_chars // 3)}"
    if not offered:
        return f"{head}\n\nNo capabilities are available."[:max_chars]
    for lines, foot in ((None, []), (2, [_SEARCH])):
        sections = [
            "\n".join([_title(name, about), *_stubs(name, actions, lines)])
            for name, (about, actions) in offered.items()
        ]
        if len(text := "\n\n".join([head, *sections, *foot])) <= max_chars:
            return text
    limit = min(max_chars, max(_OVERVIEW_LEAST, int(max_chars * _OVERVIEW_SHARE)) + len(listing))
    overview = _overview(offered, limit - len(head) - len(_SEARCH) - 4)
    text = "\n\n".join(filter(None, [head, overview, _SEARCH]))
    return text if len(text) <= max_chars else _SEARCH[:max_chars]


def _skills(listing: str, room: int) -> str:
    """A line for each, or if there are too many their names."""
    if len(listing) <= room:
        return listing
    title, *lines = listing.split("\n")
    names = ", ".join(line.partition(":")[0] for line in lines)
    return _cut(f"{title} help(caps) lists all {len(lines)}.\n{names}", room)


def _stubs(capability: str, actions: Sequence[Action], lines: int | None) -> Iterator[str]:
    """The first `lines` of each. A long result that several have is named, and spelled out once."""
    stubs = [
        (each.stub if each.brief is None else write_stub(each, each.brief)).split("\n")[:lines]
        for each in actions
    ]
    results = [stub[0].rpartition(") -> ")[2] if ") -> " in stub[0] else "" for stub in stubs]
    shared = [result for result, uses in Counter(results).items() if uses > 1 and len(result) > _LONG_RESULT]
    stem = f"{capability.title().replace('_', '')}Result"
    names = {result: f"{stem}{at + 1 if at else ''}" for at, result in enumerate(shared)}
    yield from (f"{name} = {result}" for result, name in names.items())
    for (signature, *rest), result in zip(stubs, results, strict=True):
        yield "\n".join([signature.removesuffix(result) + names.get(result, result), *rest])


def _title(name: str, about: str) -> str:
    return f"# caps.{name}: {about}" if about else f"# caps.{name}"


def _overview(offered: Menu, room: int) -> str:
    """A line for each capability. Spare room goes to the smallest: names or areas, then signatures."""
    titles = {name: _title(name, _cut(about, 80)) for name, (about, _) in offered.items()}
    shown = {name: f"{titles[name]} ({len(actions)} actions)" for name, (_, actions) in offered.items()}
    spare = room - len("\n".join(shown.values()))
    if spare < 0:
        return _cut(f"{len(offered)} capabilities: {', '.join(offered)}", room)
    order = sorted(offered, key=lambda name: len(offered[name][1]))
    for at, name in enumerate(order):
        stated = {action.name.partition(".")[2]: action.area for action in offered[name][1]}
        fuller = f"{titles[name]}\n{', '.join(stated)}"
        share = spare // (len(order) - at)
        if len(fuller) - len(shown[name]) > (share if len(stated) > _FEW else spare):
            fuller = f"{shown[name]}\n{visible(areas.overview(stated, share - 1), one_line=True)}".rstrip()
        if (growth := len(fuller) - len(shown[name])) <= spare:
            shown[name], spare = fuller, spare - growth
    for name in order:
        fuller = "\n".join([titles[name], *(action.signature for action in offered[name][1])])
        if (growth := len(fuller) - len(shown[name])) <= spare:
            shown[name], spare = fuller, spare - growth
    return "\n".join(shown.values())


def _cut(text: str, room: int) -> str:
    if len(text) <= room:
        return text
    return f"{text[: room - 4].rpartition(' ')[0]} ..." if room > 20 else ""
