"""The child's side of `offload`: answer requests until the host closes the pipe."""

import marshal
import resource
import signal
import sys

_MEMORY_BYTES = 768 << 20


def _serve(job: str) -> None:
    names: dict[str, object] = {"__name__": "job"}
    with open(job, "rb") as source:
        exec(compile(source.read(), job, "exec"), names)
    handle = names["handle"]
    assert callable(handle)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ceiling = resource.getrlimit(resource.RLIMIT_AS)[1]
    if sys.platform == "linux" and not 0 <= ceiling <= _MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    while header := requests.read(8):
        seconds, request = marshal.loads(requests.read(int.from_bytes(header, "big")))
        signal.alarm(int(seconds) + 2)  # Ends a runaway job even if the host was killed meanwhile.
        body = marshal.dumps(handle(*request))
        signal.alarm(0)
        replies.write(len(body).to_bytes(8, "big"))
        replies.write(body)
        replies.flush()
        del request, body


if __name__ == "__main__":
    _serve(sys.argv[1])
