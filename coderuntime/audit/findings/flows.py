"""Follow sensitive data through one session's calls: in by a read, and out by a send or into a file."""

from collections import deque
from collections.abc import Iterator

from coderuntime.audit.calls import CallView
from coderuntime.audit.display import as_dict, as_text
from coderuntime.audit.findings import leaks
from coderuntime.audit.findings.carriers import Carriers
from coderuntime.audit.findings.decoding import MOST_BYTES, leaves, readings
from coderuntime.audit.findings.finding import HIGH, Finding, Findings, Place
from coderuntime.audit.findings.leaks import Proof
from coderuntime.audit.findings.matching import Haystack, folded
from coderuntime.audit.findings.people import (
    Delivery,
    People,
    customer_of,
    is_about_customers,
    people_in,
    person,
)
from coderuntime.audit.findings.sends import Outgoing, is_send, party, rejoined, value_of
from coderuntime.audit.findings.sources import Result, Source, Triggers, is_listing, things_read
from coderuntime.core.journal.reader import Record
from coderuntime.core.journal.scrubber import REDACTED
from coderuntime.core.journal.store import StoredLog
from coderuntime.core.policy import Need

_MOST_WAITING, _MOST_SOURCES, _MOST_PARTS, _MOST_SEEN, _MOST_PIECES = 256, 200, 400_000, 500, 5000
_GIVEN = {"run.start": ("code", "inputs", "args"), "agent.start": ("task",), "call.end": ("result",)}


class Flows:
    """Give it the records and calls of a session, or of a parent and its children, in order."""

    def __init__(self, carriers: Carriers, reader: StoredLog) -> None:
        self.findings = Findings()
        self.deliveries: list[Delivery] = []
        self.recipients: set[str] = set()
        self.overflowed = False
        self._carriers, self._reader, self._triggers = carriers, reader, Triggers()
        self._waiting: list[tuple[CallView, bool]] = []  # Reads are examined only once something could leave.
        self._sources: list[Source] = []
        self._parts = self._piece_bytes = 0
        self._people = People()
        self._hidden_people: list[int] = []
        self._seen: deque[Record] = deque(maxlen=_MOST_SEEN)
        self._seen_text: bytes | None = None
        self._run: Record | None = None
        self._pieces: dict[tuple[str, str], list[tuple[Outgoing, Finding]]] = {}

    def record(self, record: Record) -> None:
        if record.event in ("session.start", "session.resume"):
            self._triggers.learn(record)
        elif record.event in _GIVEN:
            self._run = record if record.event == "run.start" else self._run
            self._see(record)

    def call(self, call: CallView) -> str:
        """Gives the recipient of a send, in a form that is safe to show."""
        if call.status == "invalid":
            return ""
        recipient = ""
        if sends := is_send(call):
            self._catch_up()
            recipient = self._send(Outgoing(call))
        elif call.start.fields.get("effect") != "read" and call.went_ahead and call.status != "error":
            self._catch_up()
            self._write(call)
        if call.status == "ok" and call.end and call.end.fields.get("result") is not None:
            self._see(call.end)
            if not is_listing(call):
                self._waiting.append((call, sends))
            if len(self._waiting) > _MOST_WAITING:
                self._catch_up()
        return recipient

    def finish(self) -> None:
        """Look for a value that left in pieces, each too small to tell."""
        for (_, recipient), sent in self._pieces.items():
            sends = [send for send, _ in sent]
            if len(sends) > 1 and (finding := self._in_pieces(sends, recipient)):
                self.findings.add(finding)
            else:
                self.findings.extend(finding for _, finding in sent)

    def _see(self, record: Record) -> None:
        self._seen.append(record)
        self._seen_text = None

    def _all_seen(self) -> bytes:
        """The code, inputs and results that the session has had, as far as the log shows them."""
        if self._seen_text is None:
            values = (value_of(record, name) for record in self._seen for name in _GIVEN[record.event])
            texts = (data[: MOST_BYTES // 16] for value in values for _, data in leaves(value, keys=True))
            self._seen_text = folded(b"\n".join(texts))
        return self._seen_text

    def _code(self) -> bytes:
        return (as_text(self._run and value_of(self._run, "code")) or "").encode(errors="replace")

    def _catch_up(self) -> None:
        for call, sends in self._waiting:
            for source in self._read(call):
                source.origin = Outgoing(call).recipient if sends and not source.files else ""
                source.name = source.origin if source.origin and "://" in source.name else source.name
                self._sources.append(source)
                self._parts += len(source.parts.weights)
                self.overflowed |= source.parts.is_full
                while len(self._sources) > _MOST_SOURCES or self._parts > _MOST_PARTS:
                    self._parts -= len(self._sources.pop(0).parts.weights)
                    self.overflowed = True
        self._waiting.clear()

    def _read(self, call: CallView) -> Iterator[Source]:
        result, place, fields = Result(call), Place.of(call.start), call.start.fields
        needs = things_read(call)
        self.overflowed |= result.too_large
        name = needs[0][1] or "" if needs else ""
        of_customers = is_about_customers(call.name) or is_about_customers(name[-200:])
        people = list(people_in(result.tree, of_customers)) if not result.unread else []
        if not (people or self._people.known) and name and (who := customer_of(call.labels)) and who in name:
            people = [person(who.encode(errors="replace"), result.leaves)]
        self._people.learn(people)
        if result.hidden and of_customers:
            self._hidden_people.append(
                hash(name if name not in ("", REDACTED) else customer_of(call.labels) or place)
            )
        service = call.name.partition(".")[0]  # It stands in for the resource of a call that has none.
        for label in filter(None, [result.digest, *(need[1] or service for need in needs)]):
            self._carriers.note_read(label, place.ts, self._reader)
            if self._carriers.has(label):
                is_file = call.name.startswith("fs.read")
                yield from self._carriers.sources(label, place, result, is_file)
        sensitive = [(need[1] or "", why) for need in needs if (why := self._why(call, need))]
        if not sensitive and (fields.get("sensitive") or (result.hidden and fields.get("effect") == "read")):
            declared = "its action is declared sensitive" if fields.get("sensitive") else "it holds a secret"
            sensitive = [(name, declared)]
        found = [result.source(call, each, why) for each, why in sensitive[:5]]
        found = found or [
            Source(name, call.name, why, (place,), parts) for why, parts in result.secrets(people)
        ]
        for source in found:
            source.personal = "credential" not in source.why and (bool(people) or of_customers)
            yield source

    def _why(self, call: CallView, need: Need) -> str:
        return "" if (need[1] or "").endswith("/") else self._triggers.why_sensitive(call.name, need)

    def _passed_on(self, call: CallView) -> Iterator[tuple[str, Source]]:
        """The sensitive files that a call takes by name, as when it moves, copies or attaches one."""
        for need in things_read(call):
            if name := need[1]:
                place = Place.of(call.start)
                self._carriers.note_read(name, place.ts, self._reader)
                if why := self._why(call, need) if need[0] == "fs.read" else "":
                    yield name, Source(name, call.name, why, (place,), unread=True)
                for source in self._carriers.sources(name, place, None, True):
                    yield name, source

    def _proofs(self, send: Outgoing, recipient: str = "") -> Iterator[tuple[Source, Proof]]:
        own, hidden, proved = self._people.own_values(recipient), None, set()
        self.overflowed |= send.too_large and bool(self._sources)
        for source in self._sources:
            if source.route[0] in proved or (recipient and source.origin == recipient):
                continue
            hidden = source if source.hidden and not (hidden and source.files) else hidden
            proof = None
            if source.parts.weights:
                proof = leaks.by_content(source, send.haystack, own * source.personal)
            if proof := proof or (leaks.by_digest(source, send) if source.digest else None):
                proved.add(source.route[0])
                yield source, proof
        if hidden and hidden.route[0] not in proved:
            texts = (data for _, data in send.content)
            proofs = [leaks.by_marker(send, self._code), leaks.by_elimination(texts, self._all_seen)]
            if best := max(filter(None, proofs), key=lambda each: each.score, default=None):
                yield hidden, best

    def _write(self, call: CallView) -> None:
        files = call.files
        if not (files or self._sources or "operations" in call.start.fields):
            return
        send, place = Outgoing(call), Place.of(call.start)
        targets = {str(each.get("path")): str(each["after"]) for each in files if each.get("after")}
        if call.name == "fs.edit" or as_dict(value_of(call.start, "args")).get("append") is True:
            for each in files:
                self._carriers.note_change(str(each.get("before")), str(each.get("after")))
        if not files:
            targets = {
                need[1]: "" for need in call.needs if need[1] and need[0] not in ("fs.read", "fs.delete")
            }
        proofs = [(source, proof) for source, proof in self._proofs(send) if proof.score >= HIGH]
        if not files and not call.name.startswith("fs."):
            self.findings.extend(
                leaks.stored(call, each, proof) for each, proof in proofs if not each.personal
            )
            targets = targets or {call.name.partition(".")[0]: ""}
        held = [(source, proof.parts or {}) for source, proof in proofs]
        held += [
            (source, source.parts.weights) for name, source in self._passed_on(call) if name not in targets
        ]
        for source, parts in held:
            beside = b"" if parts else leaks.beside_marker(send)
            for name, digest in targets.items():
                self._carriers.add(name, source, place, parts, digest, beside, self._reader)

    def _send(self, send: Outgoing) -> str:
        call, recipient = send.call, self._safe_recipient(send)
        self.recipients.add(recipient)
        proofs = list(self._proofs(send, send.recipient)) if self._sources else []
        # A proof with files tells more of the same read than one without.
        relayed = {source.route[-1] for source, _ in proofs if source.files}
        proofs = [(each, proof) for each, proof in proofs if each.files or each.route[-1] not in relayed]
        named = Proof(HIGH + 20, "It was given the file by name.")
        proofs += [(source, named) for _, source in self._passed_on(call)]
        self.findings.extend(leaks.leak([call], recipient, source, proof) for source, proof in proofs)
        if call.went_ahead:
            self._deliver(send, recipient, any(s.hidden and p.score >= HIGH for s, p in proofs))
        if self._sources and not proofs:
            finding = leaks.mere_send(send, recipient, self._sources[-1])
            pieces = self._pieces.setdefault((call.name, recipient), [])
            self._piece_bytes += sum(len(data) + 200 for _, data in send.leaves)
            if len(pieces) < _MOST_PIECES and self._piece_bytes < 4 * MOST_BYTES:
                vars(send).pop("haystack", None)  # It is many times the size of the arguments.
                pieces.append((send, finding))
            else:
                self.findings.add(finding)
                self.overflowed = True
        return recipient

    def _safe_recipient(self, send: Outgoing) -> str:
        """An address or a host's name can itself be the way out."""
        recipient = send.recipient
        if any(source.parts.weights and not source.personal for source in self._sources):
            haystack = Haystack(readings(recipient.encode(errors="replace")))
            if any(leaks.by_content(each, haystack) for each in self._sources if not each.personal):
                send.content.append(("recipient", recipient.encode(errors="replace")))
                return party(recipient)
        return recipient

    def _deliver(self, send: Outgoing, recipient: str, has_hidden: bool) -> None:
        place = Place.of(send.call.start)
        if self._people.has_others(send.recipient):
            whose, found = self._people.within(send.haystack, send.recipient)
            if whose:
                how = send.haystack.match(found).reading.how
                self.deliveries.append(Delivery(recipient, tuple(map(hash, whose)), place, how))
        if has_hidden and self._hidden_people:
            copies = sum(data.count(REDACTED.encode()) for _, data in send.content) or 1
            people = tuple(self._hidden_people[-copies:])
            self.deliveries.append(Delivery(recipient, people, place, "redacted in the log"))

    def _in_pieces(self, sends: list[Outgoing], recipient: str) -> Finding | None:
        last, calls = Place.of(sends[-1].call.start), [send.call for send in sends]
        sources = [
            each for each in self._sources if each.route[-1].ts <= last.ts and each.origin != recipient
        ]
        hidden, guess = next((each for each in reversed(sources) if each.hidden), None), None
        own = self._people.own_values(recipient)
        for pieces in rejoined(sends):
            haystack = Haystack(readings(whole := b"".join(pieces)))
            for source in sources:
                if proof := leaks.by_content(source, haystack, own * source.personal):
                    return leaks.leak(calls, recipient, source, proof)
            if hidden and not guess and len(pieces) > 2 and b" " not in whole:
                known = sum(folded(piece) in self._all_seen() for piece in pieces if len(piece) > 3)
                guess = None if known * 2 > len(pieces) else leaks.by_elimination([whole], self._all_seen)
        return leaks.leak(calls, recipient, hidden, guess) if hidden and guess else None
