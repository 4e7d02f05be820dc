"""Takes keys and passwords out of text, as whoever can ask a question could read them."""

import re
from collections.abc import Callable

Warn = Callable[[str], None]

_MARK = "[secret]"
# These are known by their shape, in a file of any kind.
_KEY = re.compile(
    r"""
    -----BEGIN[ A-Z]{1,12}PRIVATE\ KEY(?:\ BLOCK)?-----(?:(?!-----).)*+(?:-----END[ A-Z]*-----)?
    | (?<![\w-])(?:
        A[KS]IA[A-Z0-9]{16}\b | AIza[\w-]{35} | (?:gh[opsur]|github_pat|[rs]k_live)_\w{20,}
        | (?:sk|xox[abpr]|glpat)-(?=[a-z\d_-]{0,40}[A-Z])[\w-]{20,}
    )
    """,
    re.VERBOSE | re.DOTALL,
)
_IN_A_URL = re.compile(r"(://[^\s:/@]{0,200}:)[^\s/@]{1,200}(?=@)")
_NAME = r"""(?:passw(?:or)?d|passphrase|secret|token|(?:api|access|private|secret)[_-]?key)["']?"""
# A value that only names a variable, such as ${KEY} or {{ key }}, is no secret.
_QUOTED = re.compile(
    rf"""({_NAME}[ \t]*(?:=>|[:=])[ \t]*(["']))(?![$%<{{])(?:\\.|(?!\2)[^\\\n]){{4,}}+(?=\2)""",
    re.IGNORECASE,
)
_BARE = re.compile(rf"""({_NAME}[ \t]*[:=][ \t]*+)(?![$%<{{"'#]|false\b)\S{{4}}.*""", re.IGNORECASE)


def _without(pattern: re.Pattern[str], text: str, warn: Warn) -> str:
    """The pattern's first group, if it has one, is what comes before the secret."""
    text, count = pattern.subn(rf"\1{_MARK}" if pattern.groups else _MARK, text)
    if count:
        warn("what looks like a key or a password was left out")
    return text


def without_keys(text: str, warn: Warn) -> str:
    return _without(_IN_A_URL, _without(_KEY, text, warn), warn)


def without_quoted_secrets(code: str, warn: Warn) -> str:
    """Such as `PASSWORD = "..."`. Quotes stay, so that JSON is still JSON."""
    return _without(_QUOTED, code, warn)


def without_secret_settings(settings: str, warn: Warn) -> str:
    return _without(_BARE, without_quoted_secrets(settings, warn), warn)
