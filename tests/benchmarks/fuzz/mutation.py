"""Changes that keep JSON valid, which changing bytes seldom does, and ways to cut an input."""

import random
import re
import zlib

import atheris

_STRING = rb'"(?:[^"\\]|\\.)*+"'
_TOKEN = re.compile(_STRING + rb"(?:\s*:)?|-?\d[\d.eE+-]*|null|true|false|[][{}]")
_ODD = rb"""
    null true false 0 -1 1 2 0.5 1e999 1e308 18446744073709551616 -9223372036854775809 "" "\u0000"
    "\ud83d" "\ude00" "0" "NaN" "{" "}" "<think>" "</think>" [] [1] [null] [[]] [{}] ["a"] {}
    {"a":1} {"type":"text"} {"\ud83d":1} "1e999999999" "P999999999999D" "0001-01-01T00:00:00+23:59"
""".split()
# Between the depths at which one step and the next run out of stack.
_DEPTHS = (150, 300, 480, 950, 1450)


def _values(data):
    """The span of each JSON value, and the start of its key if it has one."""
    found, opened, key = [], [], None
    for token in _TOKEN.finditer(data):
        if token[0].endswith(b":"):
            key = token.start()
            continue
        if token[0] in b"[{":
            opened.append((token.start(), key))
        elif token[0] not in b"]}":
            found.append((*token.span(), key))
        elif opened:
            start, key = opened.pop()
            found.append((start, token.end(), key))
        key = None
    return found


def _change_a_value(data, values, chance):
    start, end, key = chance.choice(values)
    other = chance.choice(values)
    match chance.randrange(12):
        case 0 | 1 if key is not None:  # The field is as good as missing.
            return data[:key] + b'"_":' + data[start:]
        case 2 | 3:
            new = data[other[0] : other[1]]
        case 4:  # Another field, or another item.
            new = data[start:end] + b"," + data[other[2] or other[0] : other[1]]
        case 5 if data[start] == ord('"'):
            new = b'"%s"' % atheris.Mutate(data[start + 1 : end - 1], end - start + 16)
        case 6:
            depth = chance.choice(_DEPTHS) if chance.random() < 0.2 else 1
            new = b"[" * depth + data[start:end] + b"]" * depth
        case _:
            new = chance.choice(_ODD)
    return data[:start] + new + data[end:]


def mutate(data, max_size, seed):
    chance = random.Random(seed)
    roll = chance.random()
    if roll < 0.6 and (values := _values(data)):
        return _change_a_value(data, values, chance)[:max_size]
    if roll < 0.75 and len(events := data.split(mark := b"\n\n" if b"\n\n" in data else b"\n")) > 1:
        moved = events.pop(chance.randrange(len(events)))
        for _ in range(chance.randrange(3)):
            events.insert(chance.randrange(len(events) + 1), moved)
        return mark.join(events)[:max_size]
    return atheris.Mutate(data, max_size)


def pumped(data, size):
    """The input with one part repeated, which is what shows quadratic time."""
    chance = random.Random(zlib.crc32(data))
    start = chance.randrange(len(data) + 1)
    part = data[start : start + chance.choice([1, 1, 2, 3, 5, 9, 40])] or b" "
    return data[:start] + part * (size // len(part)) + data[start:]


def pieces(data, at_most=40):
    """Cut as a network might."""
    size = max(len(data) % 97 + 1, len(data) // at_most)
    return [data[at : at + size] for at in range(0, len(data), size)]
