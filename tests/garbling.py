"""Seeded damage for the tests of parsers."""

SCRAPS = [b"", b"null", b"[]", b"{}", b"-", b"1e999", b"NaN", b"\xff", b"\0", b'"', b"\n", b"\r"]
SCRAPS += [b":", b",", b";", b"\t", b"=", b"[", b"0", b"9999999999", b"\xef\xbb\xbf", b"../"]


def garbled(content, rng, within=None):
    """The bytes with one or two places replaced, among the first `within`."""
    for _ in range(rng.randint(1, 2)):
        start = rng.randrange(min(len(content), within or len(content)) + 1)
        content = content[:start] + rng.choice(SCRAPS) + content[start + rng.randrange(4) :]
    return content


def damaged(value, rng):
    """JSON with one value, at any depth, removed or replaced by one of another type."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice([None, "x", -1, 0, 1e999, 1e300, 10**400, True, [], {}, [[]]])
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = damaged(value[key], rng)
    if rng.random() < 0.1:
        del value[key]
    return value
