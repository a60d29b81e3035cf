"""What `help` printed of actions before level 3. A replay must print it again, so this never changes."""

import re

_SHOWN = 12


def listing(stubs: dict[str, str], words: str) -> str:
    scores = dict.fromkeys(stubs, 0.0 if words else 1.0)
    for word in re.findall(r"[^\W_]+", (words or "").lower()):
        stem = word.removesuffix("s") if len(word) > 3 else word
        hits = [name for name, stub in stubs.items() if stem in stub.lower() or stem in name.lower()]
        for name in hits:
            scores[name] += (1 + 1 / len(hits)) * (2 if stem in name.lower() else 1)
    found = [stubs[name] for name in sorted(filter(scores.get, stubs), key=lambda name: -scores[name])]
    if words and len(found) > _SHOWN:
        found[_SHOWN:] = [f"{len(found) - _SHOWN} more match; add words to narrow."]
    return "\n".join(found)
