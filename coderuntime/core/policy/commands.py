"""Patterns for command lines, matched word by word: as paths, `rm *` would miss `rm -rf a/b`."""

import re

from coderuntime.core.policy.globs import compile_glob

_ANY = ("*", "**")
_PIECE = re.compile(r"""'([^']*)'|"((?>(?:[^"\\]+|\\.)*))"|\\(.)|([^ \t\r\n'"\\]+)|['"\\]""", re.DOTALL)


def split_words(command: str) -> list[str]:
    """What `shlex.split` gives, which takes quadratic time over a long word."""
    words: list[list[str]] = []
    end = -1
    for found in _PIECE.finditer(command):
        if found.lastindex is None:
            raise ValueError("a quotation or an escape does not end")
        if found.start() > end:
            words.append([])
        text, end = found[found.lastindex], found.end()
        words[-1].append(re.sub(r'\\(["\\])', r"\1", text) if found[2] else text)
    return ["".join(pieces) for pieces in words]


class CommandPattern:
    """A program, then globs for its first arguments. Further arguments are free."""

    def __init__(self, text: str) -> None:
        try:
            program, *words = split_words(text)
        except ValueError:
            program, *words = text.split()
        while words and words[-1] in _ANY:
            words.pop()
        self._program = compile_glob("**" if program in _ANY else program)
        self._words = [compile_glob(_flat(word)) for word in words]

    def matches(self, argv: list[str], broadly: bool) -> bool:
        """Read broadly, the words may have others between them: `git push` covers `git -C . push`."""
        program, arguments = argv[0], [_flat(each) for each in argv[1:]]
        if not (self._program(program) or (broadly and self._program(program.rpartition("/")[2]))):
            return False
        if broadly:
            rest = iter(arguments)
            return all(any(map(word, rest)) for word in self._words)
        return len(arguments) >= len(self._words) and all(
            word(each) for word, each in zip(self._words, arguments, strict=False)
        )


def _flat(word: str) -> str:
    """Let `*` cross slashes, by swapping them for the one character that no argument can hold."""
    return word.replace("/", "\0")
