"""The user's own file of secrets, and the placeholders that stand for them in whatever is stored or sent.

It lies outside every run folder, since those get shared. A placeholder is random, so it tells nothing of its
value. The same value gets the same one, so runs can be compared without the file.
"""

import fcntl
import json
import logging
import os
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from marl.errors import Refused
from marl.schema.secrets import MASK, PLACEHOLDER, Keys, map_leaves, replaced

logger = logging.getLogger("marl")
VARIABLE = "MARL_SECRET_"  # before a placeholder's id, the environment variable that gives its value
Secrets = dict[str, object]  # by id

_held: Secrets = {}  # secrets that did not come from the file, or could not be written to it
_writing = threading.Lock()  # a POSIX lock does not keep threads apart


def file() -> Path:
    """Where this user's secrets are."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "marl/secrets.jsonl")


def hidden(values: Any) -> Any:
    """Nested settings with a placeholder for each secret. New secrets go into the file."""

    def placeholder(secret: object, _: Keys) -> object:
        if isinstance(secret, str) and (secret == MASK or PLACEHOLDER.fullmatch(secret)):
            return secret
        return f"<secret-{_id_in(_known(), secret) or _add(secret)}>"

    return replaced(values, placeholder)


def revealed(values: Any, needed: bool = True) -> Any:
    """Nested settings with the value of each placeholder. Unless `needed`, one without a value stays."""
    problems: dict[str, Keys] = {}

    def reveal(text: object, keys: Keys) -> object:
        if not (isinstance(text, str) and (ids := PLACEHOLDER.findall(text))):
            return text
        found = _find(ids)
        problems.update({_missing(id, keys): keys for id in ids if id not in found})
        if PLACEHOLDER.fullmatch(text):  # a swept value may be a number
            return found.get(ids[0], text)
        return PLACEHOLDER.sub(lambda each: str(found.get(each[1], each[0])), text)

    whole = map_leaves(values, reveal)
    if problems and needed:
        raise Refused(problems)
    return whole


def secrets_for(values: object) -> Secrets:
    """What a process on another machine must `hold`, to hide and reveal these settings as this one does."""
    return _find(PLACEHOLDER.findall(repr(hidden(values))))


def hold(secrets: Mapping[str, object]) -> None:
    """Lets this process use secrets that its own file may lack."""
    _held.update(secrets)


def _missing(id: str, keys: Keys) -> str:
    return (
        f"{'.'.join(keys)} holds a secret that is not in {file()}, as when a run comes from another user or "
        f"machine. Set the environment variable {VARIABLE}{id} to its value, or give the setting anew."
    )


def _find(ids: list[str]) -> Secrets:
    hold({id: os.environ[VARIABLE + id] for id in ids if VARIABLE + id in os.environ})
    known = _known() if ids else {}
    return {id: known[id] for id in ids if id in known}


def _known() -> Secrets:
    """All known secrets. Those that this process holds come first, so that they keep their ids."""
    stored: Secrets = {}
    with suppress(OSError), _writing:  # closing the file would release another thread's lock
        stored = _parsed(file().read_bytes().splitlines())
    return _held | stored | _held


def _parsed(lines: Iterable[bytes]) -> Secrets:
    secrets: Secrets = {}
    for line in lines:
        with suppress(ValueError, TypeError):  # torn by a crash
            secrets |= json.loads(line)
    return secrets


def _id_in(secrets: Secrets, secret: object) -> str | None:
    return next((id for id, each in secrets.items() if json.dumps(each) == json.dumps(secret)), None)


def _add(secret: object) -> str:
    """Stores a secret and returns its new id, or the id that another process has just given it."""
    id, path = os.urandom(6).hex(), file()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _writing, open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
            if os.fstat(stream.fileno()).st_mode & 0o077:  # it was copied here
                os.fchmod(stream.fileno(), 0o600)
            with suppress(OSError):  # some cluster file systems have no locks
                fcntl.lockf(stream, fcntl.LOCK_EX)
            stream.seek(0)
            content = stream.read()
            if earlier := _id_in(_parsed(content.splitlines()), secret):
                return earlier
            end = "" if content.endswith(b"\n") or not content else "\n"
            stream.write(f"{end}{json.dumps({id: secret})}\n".encode())
            stream.flush()
            os.fsync(stream.fileno())
    except OSError as error:
        hold({id: secret})
        logger.warning(
            f"Cannot keep a secret in {path}: {error.strerror}. A resume will ask for it again. Set "
            "XDG_STATE_HOME to a folder of your own to keep it there."
        )
    return id
