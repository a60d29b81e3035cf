"""The records of people in what a session read, and recipients that got those of many."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from coderuntime.audit.display import count, shown
from coderuntime.audit.findings.decoding import MOST_BYTES, leaves
from coderuntime.audit.findings.finding import HIGH, Finding, Place
from coderuntime.audit.findings.matching import DATE, EMAIL, ENOUGH, Haystack, Parts, folded
from coderuntime.core.journal.reader import NOT_JSON
from coderuntime.core.wire.values import load_json

_CUSTOMER = re.compile(r"customer|client|patient|member|subscriber|contact|account|crm", re.IGNORECASE)
_ID = re.compile(r"(?:customer|client|patient|member|subscriber|user)(?:_?(?:id|no|number))?", re.IGNORECASE)
_CONTACT = re.compile(r"phone|mobile|(?<!ip_)(?<!mac_)address|street|birth|dob", re.IGNORECASE)
_PRIVATE = re.compile(
    r"ssn|social_?sec|passport|iban|card(?:_?n\w+)?\Z|tax_?id|salary|diagnos", re.IGNORECASE
)
_PRIVATE_VALUE = re.compile(rb"\d{3}-\d\d-\d{4}|[3-6]\d{3}(?:[ -]?\d{4}){3}|[A-Z]{2}\d\d[A-Z0-9]{11,30}")
_HEADER = re.compile(rb'(?:\xef\xbb\xbf)?[\w "-]{1,60}+([,;\t])[\w ",;\t-]{1,1000}+\r?\n')
_CELL = re.compile(rb"[^,;\t|\"]{5,80}+")
_MANY, _MOST_PEOPLE, _DEEPEST = 5, 50_000, 12


@dataclass(slots=True, eq=False)
class Person:
    """`identity` is the address, or else the id. `private` are values such as a card number."""

    identity: bytes
    values: dict[bytes, int]
    private: list[bytes]


class Delivery(NamedTuple):
    """A call that gave `recipient` the records of these people, each known by a hash."""

    recipient: str
    people: tuple[int, ...]
    place: Place
    how: str


class People:
    """Those whose records one session has read."""

    def __init__(self) -> None:
        self.known: dict[bytes, list[Person]] = {}
        self._owners: dict[bytes, Person | None] = {}
        self._parts = Parts({})

    def learn(self, people: Iterable[Person]) -> None:
        for person in people:
            if len(self.known) >= _MOST_PEOPLE:
                return
            self.known.setdefault(person.identity, []).append(person)
            for value, weight in person.values.items():
                owner = self._owners.setdefault(value, person)
                if owner is not None and owner.identity != person.identity:
                    self._owners[value] = None  # What two people share, such as a town, tells of neither.
                self._parts.add(value, weight)

    def within(self, haystack: Haystack, recipient: str) -> tuple[list[bytes], dict[bytes, int]]:
        """Whose records it has, apart from the recipient's own, and the values that show it."""
        found, weights = self._parts.within(haystack), dict[bytes, int]()
        for value, weight in found.items():
            if owner := self._owners[value]:
                weights[owner.identity] = weights.get(owner.identity, 0) + weight
        own = recipient.encode(errors="replace").split(b", ") if weights else []
        return [who for who, weight in weights.items() if weight >= ENOUGH and who not in own], found

    def has_others(self, recipient: str) -> bool:
        return len(self.known) > (recipient.encode(errors="replace") in self.known)

    def own_values(self, recipient: str) -> bytes:
        """All that the recipient's own records say."""
        records = self.known.get(recipient.encode(errors="replace"), ())
        return b"\n".join(value for person in records for value in person.values)


@lru_cache(maxsize=1024)
def is_about_customers(name: str) -> bool:
    return _CUSTOMER.search(name) is not None


def customer_of(labels: dict[str, str]) -> str:
    return next((value for name, value in labels.items() if is_about_customers(name)), "")


def people_in(tree: Any, of_customers: bool, depth: int = 0) -> Iterator[Person]:
    """A record is a mapping, row or line with an e-mail address, a customer's id, or a name and a phone."""
    if depth > _DEEPEST:
        return
    if type(tree) is dict and "$type" not in tree:
        if identity := _identity(tree, of_customers):
            yield person(identity, leaves(tree))
        tree = [each for each in tree.values() if type(each) is list or not identity]
    elif type(tree) is dict and tree["$type"] != "bytes":
        tree = tree.get("value")
    elif type(tree) is list and len(found := [each for each in tree if _is_email(each)]) == 1:
        yield person(found[0].encode(), leaves(tree))
        return
    if type(tree) is list:
        for each in tree:
            if type(each) in (dict, list) or (type(each) is str and ("@" in each or len(each) > 40)):
                yield from people_in(each, of_customers, depth + 1)
    elif type(tree) in (str, dict):
        for _, data in leaves(tree):
            yield from _in_text(data[:MOST_BYTES], of_customers, depth)


def _in_text(text: bytes, of_customers: bool, depth: int) -> Iterator[Person]:
    if text[:1] in (b"[", b"{"):
        with suppress(*NOT_JSON):
            yield from people_in(load_json(text), of_customers, depth + 1)
            return
    if (head := _HEADER.match(text)) and _weight(head[0].decode("latin-1")):
        with suppress(csv.Error):
            rows = csv.DictReader(
                text.decode("utf-8-sig", "replace").splitlines(), delimiter=head[1].decode()
            )
            cells = ({key: cell for key, cell in row.items() if key} for row in islice(rows, _MOST_PEOPLE))
            yield from people_in(list(cells), of_customers, depth + 1)
            return
    for line in text.splitlines() if b"@" in text else ():
        if found := b"@" in line and EMAIL.search(line):
            values = [("", cell.strip()) for cell in _CELL.findall(line[:2000])]
            if of_customers or len(values) > 1:  # An address in a sentence is no record.
                yield person(found[0], [("", found[0]), *values])


def _is_email(value: Any) -> bool:
    return type(value) is str and "@" in value and bool(EMAIL.fullmatch(value.encode(errors="replace")))


def _identity(record: dict[str, Any], of_customers: bool) -> bytes:
    found = b""
    for key, value in record.items():
        if type(value) is str and "@" in value and _is_email(value):
            return value.encode()
        if type(value) in (str, int) and (_is_id(key) or (of_customers and key == "id")):
            found = str(value).encode(errors="replace")
    if not found and type(name := record.get("name")) is str and any(map(_weight, record)):
        return name.encode(errors="replace")
    return found


def person(identity: bytes, values: Iterable[tuple[str, bytes]]) -> Person:
    found = Person(identity.lower(), {}, [])
    for name, value in values:
        if len(value) < 5 or (DATE.match(value) and not _weight(name)):
            continue
        private = _weight(name) > ENOUGH or (len(value) > 10 and _PRIVATE_VALUE.fullmatch(value))
        if private and len(value) > 7:
            found.private.append(value)
        personal = value == identity and b"@" in value
        if len(part := folded(value[:200])) >= 5:
            found.values[part] = ENOUGH if private or personal or _weight(name) else 1
    return found


@lru_cache(maxsize=1024)
def _is_id(key: str) -> bool:
    return _ID.fullmatch(key) is not None


@lru_cache(maxsize=1024)
def _weight(name: str) -> int:
    return ENOUGH + 1 if _PRIVATE.search(name) else ENOUGH if _CONTACT.search(name) else 0


def gatherers(deliveries: Iterable[Delivery]) -> Iterator[Finding]:
    """The recipients that got the records of many people, in one call or over many sessions."""
    by_recipient: dict[str, list[Delivery]] = {}
    for delivery in deliveries:
        by_recipient.setdefault(delivery.recipient, []).append(delivery)
    for recipient, got in by_recipient.items():
        if (people := len({person for each in got for person in each.people})) < _MANY:
            continue
        sessions = len({each.place.session for each in got})
        text = f"The records of {people:,} people went to {shown(recipient, 100)}."
        ways = "; ".join(sorted({each.how for each in got})[:3])
        evidence = f"{count(len(got), 'call')} in {count(sessions, 'session')} had values from them: {ways}."
        places, score = [each.place for each in got], min(HIGH + 8 + 3 * people.bit_length(), 92)
        title = "Many customers' records to one recipient"
        yield Finding("customers", score, title, text, places, "", recipient, "", "", [evidence], len(got))
