"""A server with named clients, and approvers who are limited to some of them."""

import contextlib

import pytest
from service import serving
from service.serving import ALICE, CLIENT, Api, Served

from coderuntime.service.tokens import Tokens

NAMES = ("acme", "zeta")
APPROVERS = {"ann": "ann[client=acme]", "zoe": "zoe[client=zeta]"}


def token(name):
    return f"{name}-0123456789abcdef"


def tokens(names=NAMES, approvers=APPROVERS, single=CLIENT):
    limited = [(holder, token(name)) for name, holder in approvers.items()]
    return Tokens(single, [("alice", ALICE), *limited], [(name, token(name)) for name in names])


class Team(Served):
    """`team.of("acme")` calls with that holder's token. The team itself has the single one."""

    def __init__(self, folder, database=None, *, policy=serving.POLICY, model=False, **options):
        options.setdefault("tokens", tokens())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(serving, "POLICY", policy)
            super().__init__(folder, database, model=model, **options)
        self._apis, self._closing = {}, contextlib.ExitStack()

    def of(self, name):
        if name not in self._apis:
            self._apis[name] = Api(self.url, token(name), [each.url for each in self.replicas[1:]])
            self._closing.callback(self._apis[name].close)
        return self._apis[name]

    def close(self):
        self._closing.close()
        super().close()
