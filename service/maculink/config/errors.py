"""Error messages for a config file. No message quotes a value, since it may be a secret."""

import difflib
import re
import tomllib
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel
from pydantic_core import ErrorDetails

# (pattern, hint): the first pattern that matches the offending line applies.
_TOML_ERROR_HINTS = (
    (r"\x00", "the file is not UTF-8 text; save it as UTF-8"),
    (r"=[^\"']*[\u2018-\u201f\u00ab\u00bb]|^[^#]*[\u2018-\u201f]\s*$", 'type straight quotes (")'),
    (r"[\u00a0\u202f\u200b\ufeff]", "it holds an invisible character; type the line again"),
    (r'=\s*"[^"]*\\', "write paths with /, and put other text with a backslash in single quotes"),
    (r";\s*$", "a line ends with no semicolon"),
    (r"^\s*(;|//)", "a comment starts with #"),
    (r"^\s*[^\s\[][^=]*$", "a setting is written name = value, and a title needs a # before it"),
    (r"(?i)=\s*(true|false|yes|no|on|off)\s*(#|$)", "write true or false, in lowercase"),
    (r"=\s*\d+,\d", "write a number with a point, and with no commas"),
    (r"=\s*[^\s\"'\[{]", "text needs quotes around it"),
)


def format_syntax_error(error: tomllib.TOMLDecodeError) -> str:
    """Return the line number of a TOML syntax error and its probable cause."""
    lines = error.doc.rstrip().split("\n")
    line_number = min(error.lineno, len(lines))
    if error.msg.startswith(("Cannot declare", "Cannot overwrite")):
        cause = "this is set twice; the entries of a list each start with [[double brackets]]"
    else:
        line = lines[line_number - 1]
        hints = (hint for pattern, hint in _TOML_ERROR_HINTS if re.search(pattern, line))
        cause = next(hints, error.msg)
    return f"line {line_number} is not valid TOML: {cause}"


def format_validation_error(error: ErrorDetails, root: type[BaseModel]) -> str:
    """Return one pydantic error as `setting.name: cause`. `root` is the model that raised it."""
    location = error["loc"]
    parts = (f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location)
    name = "".join(parts).lstrip(".")
    match error["type"]:
        case "extra_forbidden":
            return f"unknown setting {name!r}{_suggest_setting_name(location, root)}"
        case "missing":
            return f"{name} is missing"
        case "tuple_type":
            return f"{name} is a list: write [[{name}]] above each entry"
        case "model_type":
            return f"{name} is a section: write its settings under a heading in [brackets]"
        case "ip_any_network":
            return f"{name}: give an IP address, or a network such as 10.1.2.0/24"
        case "zoneinfo_str":
            return f"{name}: give a time zone such as Europe/London (case-sensitive)"
    cause = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f"{name}: {cause}" if name else cause


def iter_setting_paths(model: type[BaseModel]) -> Iterator[tuple[str, ...]]:
    """Yield every section and setting, as in ("listener",) and ("listener", "port")."""
    for name, field in model.model_fields.items():
        yield (name,)
        field_types: tuple[Any, ...] = (field.annotation, *get_args(field.annotation))
        for field_type in field_types:
            if isinstance(field_type, type) and issubclass(field_type, BaseModel):
                yield from ((name, *subpath) for subpath in iter_setting_paths(field_type))


def _suggest_setting_name(location: tuple[int | str, ...], root: type[BaseModel]) -> str:
    *section, unknown_name = (part for part in location if isinstance(part, str))
    paths = list(iter_setting_paths(root))
    if parents := [".".join(path[:-1]) for path in paths if path[-1] == unknown_name]:
        hints = (f"under {parent}" if parent else "above all headings" for parent in parents)
        return f" (it belongs {' or '.join(hints)})"
    siblings = [path[-1] for path in paths if list(path[:-1]) == section]
    matches = difflib.get_close_matches(unknown_name.lower(), siblings, n=1)
    return f" (did you mean {matches[0]!r}?)" if matches else ""
