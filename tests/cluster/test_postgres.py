"""With the logs in a database, the nodes need share no disk."""

from functools import partial

import psutil
import pytest
from postgres_server import PASSWORD
from ray_shop import shop

from coderuntime import Policy, Runtime


@pytest.mark.parametrize("secret", [None, b"0123456789abcdef" * 2], ids=["clear", "encrypted"])
def test_a_session_outlives_its_actor_and_is_approved_and_finished_on_another(
    make_pool, postgres, book, secret
):
    values = {"audit_values": "encrypted", "audit_secret": secret} if secret else {}
    policy = Policy(allow=["shop.order"], ask=["shop.refund"])
    make_runtime = partial(Runtime, [shop], policy=policy, audit=postgres, approver="pause", **values)
    with make_pool(make_runtime) as pool, make_pool(make_runtime) as other:
        with pool.session() as session:
            pid = session.run("pid = caps.shop.order(book, 'first'); pid", inputs=book.inputs).value
            psutil.Process(pid).kill()
            while (result := session.run("pid")).error:  # The pool may not have heard of the death yet.
                assert result.error.kind == "crashed"
            assert result.value == pid
            paused = session.run("caps.shop.refund(book, 'second')")
        assert other.pending() == paused.pending
        other.decide(session.id, paused.pending[0].id, True)
        with other.resume(session.id) as resumed:
            assert resumed.proceed().value == "refunded"
        assert book.items() == ["first", "second"]
        assert resumed.log.read_text().count('"call.start"') == 2
        assert ("'second'" in resumed.log.read_text()) == (secret is None)
        assert pool.audit.startswith("postgresql://app@")
        assert PASSWORD[:6] not in f"{pool.audit!r} {resumed.log!r}"
