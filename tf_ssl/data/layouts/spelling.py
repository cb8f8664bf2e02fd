"""Says when two class names are one class, whether they come from folders, tables or a model."""

import collections
import functools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable

_NUMBER = re.compile(r"[+-]?\d{1,15}(\.\d+|,0)?(e[+-]\d\d?)?", re.ASCII)


@functools.lru_cache(2**16)
def key(name: str) -> str:
    """Is the same for names that differ in case, spaces, Unicode form or how a number is written.

    >>> key("Hot  dog "), key("1.0"), key("01"), key("1.10")
    ('hot dog', '1', '1', '1.10')
    """
    plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    is_whole = _NUMBER.fullmatch(plain) and (number := float(plain.replace(",", "."))).is_integer()
    return str(int(number)) if is_whole else plain


def unified(names: Iterable[str], pairs_for_case: int = 1) -> Callable[[str], str]:
    """Returns a function from any spelling to the commonest among `names`, or a number's shortest.

    In an alphabet `a` and `A` are two classes. They are, if `pairs_for_case` letters come as both.
    """
    counts = collections.Counter(names)
    pairs = [name for name in counts if len(name) == 1 and name > name.upper() in counts]
    has_case = len(pairs) >= pairs_for_case

    def own_key(name: str) -> str:
        return name.strip() if has_case and len(name.strip()) == 1 else key(name)

    def merit(name: str) -> tuple[int, bool, int]:
        is_number = _NUMBER.fullmatch(key(name))
        return -len(name) if is_number else 0, name == name.strip(), counts[name]

    best = {
        own_key(name): name for name in sorted(counts, key=merit, reverse=True)[::-1]
    }  # a tie: the first
    return lambda name: best.get(own_key(name), name)


def like(names: Collection[str]) -> Callable[[str], str]:
    """Returns a function from any spelling to the one in `names`, such as a model's classes."""
    spelled, exact = unified(names), set(names)
    return lambda name: name if name in exact else spelled(name)
