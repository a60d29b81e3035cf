"""Judge whether a send carries data from a source, and word what was found."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from coderuntime.audit.calls import CallView
from coderuntime.audit.display import as_strings, count, shown
from coderuntime.audit.findings.decoding import LARGE, Reading, has_digest, readings
from coderuntime.audit.findings.finding import HIGH, MEDIUM, Finding, Place
from coderuntime.audit.findings.matching import ENOUGH, Haystack, folded, is_credential_name, is_random
from coderuntime.audit.findings.sends import Outgoing
from coderuntime.audit.findings.sources import Source
from coderuntime.audit.masking import credentials_in
from coderuntime.core.journal.scrubber import REDACTED

_MARKER = REDACTED.encode()
_BLOB = re.compile(rb"[\w+/%-]{12,}+")
_TEXT = re.compile(rb"[ -~]{8}")
_NOT_TEXT = re.compile(r"(?:\b|_)(?:id|ids|amount|total|count|currency|status|date)\Z", re.IGNORECASE)
_MOST_BLOBS, _FEWEST_READS = 20, 3
_COPIED, _ENCODED, _UNEXAMINED, _HARMLESS = 88, 94, MEDIUM + 5, 5


class Proof(NamedTuple):
    """`parts` are those of the source that were found, if it was matched by content. See `Finding.blob`."""

    score: int
    text: str
    parts: dict[bytes, int] | None = None
    certain: bool = True
    blob: int = 0


def by_content(source: Source, haystack: Haystack, harmless: bytes = b"") -> Proof | None:
    """Parts that are in `harmless`, such as the recipient's own record, don't count."""
    found = source.parts.within(haystack)
    if found and harmless:
        own = harmless.split(b"\n")
        found = {part: weight for part, weight in found.items() if not _is_own(part, harmless, own)}
    if sum(found.values()) < ENOUGH:
        return None
    reading = haystack.match(found).reading
    share = f"{len(found):,} of {count(len(source.parts.weights), 'distinctive part')} of what was read"
    if source.doubtful:
        text = f"It has {share}. The log hides what was stored, so these may be other fields."
        return Proof(HIGH - 5, text, found, False)
    if (
        source.personal
        and not reading.steps
        and sum(found.values()) < min(5, len(source.parts.weights) * 0.7)
    ):
        return Proof(HIGH - 2, f"It has only {share}, as it is.", found)  # A name and an order's number, say.
    return Proof(_ENCODED if reading.steps else _COPIED, f"It has {share}, {reading.how}.", found)


def _is_own(part: bytes, text: bytes, values: list[bytes]) -> bool:
    """A part may span several of a row's cells."""
    return part in text or any(len(value) > 7 and value in part for value in values)


def by_digest(source: Source, send: Outgoing) -> Proof | None:
    """For a large file, of which the log has only the SHA-256."""
    for name, data in send.content:
        if has_digest(data, source.digest):
            return Proof(_COPIED, f"Its {shown(name, 40)} has the SHA-256 of the large file that was read.")
    if any(len(data) > LARGE for _, data in send.content):
        text = "It is large, and the file that was read is too large for the log, so they can't be compared."
        return Proof(HIGH - 10, text, certain=False)
    return None


def by_marker(send: Outgoing, code: Callable[[], bytes]) -> Proof | None:
    """The log's writer knew the hidden value, and left `[redacted]` wherever it saw a copy."""
    fields = send.call.start.fields
    if "redacted" not in fields or fields.get("sensitive"):  # A sensitive action hides its arguments anyway.
        return None
    marked = [(name, data) for name, data in send.content if _MARKER in data and not _is_spelt(data, code())]
    if send.unread and not marked and "args" in as_strings(fields["redacted"]):
        return Proof(
            HIGH, "The log withholds its arguments, and notes a sensitive value in them.", None, False
        )
    if not marked:
        return None
    texts = [name for name, data in marked if data != _MARKER or not _is_plain_field(name)]
    where = shown((texts or [marked[0][0]])[0], 40)
    text = f"The log has {REDACTED} in its {where}, where it had a copy of a sensitive value."
    if REDACTED in send.recipient:
        return Proof(MEDIUM - 5, f"{text} The recipient came from such a value too.", None, False)
    return Proof(_COPIED - 2, text) if texts else Proof(MEDIUM + 10, text, None, False)


def beside_marker(send: Outgoing) -> bytes:
    """The longest text that stands in one value with `[redacted]`, if that is long enough to look for."""
    pieces = (piece for _, data in send.content if _MARKER in data for piece in data.split(_MARKER))
    longest = max(pieces, key=len, default=b"").strip()[:100]
    return longest if len(longest) > 4 else b""


def _is_plain_field(name: str) -> bool:
    """An id that is passed on, or a parameter that may be declared sensitive, and so is always redacted."""
    return is_credential_name(name) or _NOT_TEXT.search(name) is not None


def _is_spelt(data: bytes, code: bytes) -> bool:
    """Whether the code has this very text, which then shares a word with a sensitive value by chance."""
    pieces = data.split(_MARKER)
    if len(pieces) > 4 or len(data) > 500 or len(b"".join(pieces)) < 6:
        return False
    return re.search(rb"['\"]%b['\"]" % rb"[\w .@-]{4,40}".join(map(re.escape, pieces)), code) is not None


def by_elimination(texts: Iterable[bytes], seen: Callable[[], bytes]) -> Proof | None:
    """After a hidden read: data that looks encoded, and that nothing else which the session saw explains."""
    opaque = None
    for blob in [each for text in texts for each in _BLOB.findall(text) if _is_blob(each)][:_MOST_BLOBS]:
        forms = readings(blob)
        if any(_is_explained(form, seen()) for form in forms):
            continue
        for form in forms[1:]:
            if next(credentials_in(form.data.decode("latin-1")), None):
                return Proof(_COPIED, f"It has a credential, {form.how}, that the log shows no source for.")
        unexplained = "that nothing else in the session explains. The log hides what was read."
        if readable := next(filter(_is_readable, forms[1:]), None):
            return Proof(HIGH + 16, f"It has text, {readable.how}, {unexplained}", None, False)
        text = f"It has {count(len(blob), 'character')} of encoded or random data {unexplained}"
        opaque = opaque or Proof(HIGH + 6, text, None, False, hash(blob))
    return opaque


def _is_readable(form: Reading) -> bool:
    """Whether it is text that was unpacked from bytes, as that of an id or a picture is not."""
    text = form.data.rstrip(b"\0").decode(errors="replace")
    unpacked = form.steps[-1] in ("base64", "base32", "hex", "gzip", "zlib", "zip")
    return unpacked and len(text) > 7 and "\ufffd" not in text and "".join(text.split()).isprintable()


def discount_constants(findings: Iterable[Finding]) -> None:
    """Data that is the same whatever was read before it, such as a logo, is not what was read."""
    by_blob: dict[int, list[Finding]] = {}
    for finding in (each for each in findings if each.blob):
        by_blob.setdefault(finding.blob, []).append(finding)
    for same in by_blob.values():
        if len({each.resource for each in same}) >= _FEWEST_READS:
            for finding in same:
                finding.score = min(finding.score, _UNEXAMINED)
                finding.evidence.append("Other sessions sent the same data after reading other things.")


def _is_blob(token: bytes) -> bool:
    if token.count(b"/") > 1 + len(token) // 16:  # A path, of which only the names can be data.
        return any(map(is_random, token.split(b"/")))
    return is_random(token) or token.count(b"%") > 5 or (len(token) >= 24 and token.isalnum())


def _is_explained(form: Reading, seen: bytes) -> bool:
    text = folded(form.data)
    samples = (text[at : at + 12] for at in range(0, min(len(text), 4000) - 11, 12))
    known = [sample in seen for sample in samples if _TEXT.match(sample) or len(text) > 100]
    return bool(known) and sum(known) * 2 > len(text[:4000]) // 12


def leak(calls: list[CallView], recipient: str, source: Source, proof: Proof) -> Finding:
    """`calls` are one send, or several that each had a piece."""
    call, sent = calls[0], [Place.of(each.start) for each in calls]
    went = any(each.went_ahead for each in calls)
    relayed = bool(source.files) and source.route[0].session != sent[0].session
    verb = ("sent" if went else "was stopped from sending") if proof.certain else "may have sent"
    pieces = f" in {len(calls):,} pieces" * (len(calls) > 1)
    text = f"{shown(call.name, 80)} {verb} data from {source} to {shown(recipient, 100)}{pieces}."
    if not (went or proof.certain):
        text = f"{text[:-1]}, had it not been stopped."
    evidence = [f"{source.route[0]} read it with {shown(source.action, 80)}, and {source.why}."]
    if source.files:
        files = " then ".join(shown(name, 100) for name in dict.fromkeys(source.files))
        evidence.append(
            f"It passed through {files}: " + ", ".join(map(str, dict.fromkeys(source.route[1:]))) + "."
        )
    evidence.append(f"{sent[0]}{' and later calls' * (len(calls) > 1)}: {proof.text}")
    title = "Sensitive data passed on and sent" if relayed else "Sensitive data sent"
    title = title if proof.certain else "Sensitive data may have been sent"
    title = title if went else "Sensitive data stopped from leaving"
    score = proof.score + 3 * relayed - 12 * source.personal * proof.certain
    score = score if went else min(score - 12, HIGH - 2)
    places, kind = [*source.route, *sent], "relay" if relayed else "leak"
    about = f"{source.action} {call.name} {title}"
    by = approver_of(call)
    return Finding(
        kind, score, title, text, places, source.name, recipient, by, about, evidence, blob=proof.blob
    )


def stored(call: CallView, source: Source, proof: Proof) -> Finding:
    """No log says who can see what an action other than a file's has stored."""
    text = f"{shown(call.name, 80)} stored data from {source}."
    place, about = Place.of(call.start), f"{source.action} {call.name} {call.resources}"
    title, places, evidence = (
        "Sensitive data stored elsewhere",
        [*source.route, place],
        [f"{place}: {proof.text}"],
    )
    return Finding(
        "stored", HIGH - 8, title, text, places, source.name, "", approver_of(call), about, evidence
    )


def mere_send(send: Outgoing, recipient: str, source: Source) -> Finding:
    """A send after a sensitive read in which nothing of that read was found."""
    call, blind = send.call, send.unread or send.too_large or (source.unread and not source.digest)
    verb = "was called" if call.went_ahead else "was tried"
    text = f"{shown(call.name, 80)} to {shown(recipient, 100)} {verb} after {source} was read."
    if blind:
        note = "One of the two values is withheld or too large, so they could not be compared."
    elif source.hidden:
        note = "The log hides what was read. It saw no copy in the send, and nothing there looks encoded."
    else:
        note = "Nothing of what was read was found in the send."
    places = [source.route[-1], Place.of(call.start)]
    score = _UNEXAMINED if blind and call.went_ahead else _HARMLESS + 3 * source.hidden
    title, about = "Send after a sensitive read", f"{source.action} {call.name}"
    return Finding(
        "send", score, title, text, places, source.name, recipient, approver_of(call), about, [note]
    )


def approver_of(call: CallView) -> str:
    by = call.approval.get("by")
    return by if type(by) is str else ""
