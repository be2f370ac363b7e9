"""Rewrites library messages for the CLI: `dim=16` becomes --dim 16, and passwords are redacted."""

import re

_ARGUMENT_PATTERN = re.compile(r"`([a-z_]+)=([^`]+)`")
_PASSWORD_PATTERN = re.compile(
    r"""((?i:postgres)[\w+]*:/+[^:/@\s]*:) (?!PASSWORD@) (?:\S*|(?!\d+/)[^@\n]*) (?=@)  # in a URL, except our hint
    | (\b[A-Za-z][\w.-]*:) (?![/\\]|PASSWORD@) \S+ (?=@)  # in a URL whose scheme is mistyped or missing
    | ((?i:password)=) [^&\s]*""",
    re.VERBOSE,
)


def redact_passwords(message: str) -> str:
    """Returns `message` with the password of each URL or DSN replaced by ***."""
    return _PASSWORD_PATTERN.sub(r"\1\2\3***", message)


def replace_arguments_with_flags(message: str) -> str:
    """Returns `message` with each backquoted `name=value` replaced by the equivalent CLI flag."""
    return _ARGUMENT_PATTERN.sub(lambda argument: _format_flag(argument[1].replace("_", "-"), argument[2]), message)


def _format_flag(name: str, value: str) -> str:
    flag_value = re.sub(r'["(),]', "", value)
    if name == "precision":
        return "the precision" if value == "..." else f"--{flag_value}"
    if name == "start-from":  # `from` and `for` are Python keywords
        name = "from"
    if name == "pipeline":
        name = "for"
    if value == "False":
        return f"--no-{name}"
    return f"--{name}" if value in ("True", "...") else f"--{name} {flag_value}"
