"""A model's secrets: withheld wherever its settings are printed, and put back when those are applied."""

import re
from collections.abc import Sequence

from llmgw.engines import checks
from llmgw.proto.models import ModelSpec, Profile
from llmgw.proto.views import ModelChange
from llmgw.util.errors import BadInput
from llmgw.util.readable import count

KEPT = "(unchanged)"
"""Stands for a secret."""

_NAME = r"(?:token|key|api[_-]?keys|secrets?|password|passwd|passphrase|pwd|credentials?|auth|authorization)"
_KNOWN_TOKEN = r"\b(?:hf_|sk-|gh[opsu]_|github_pat_|glpat-|nvapi-)[\w-]{16}"
_SECRET_FLAG = re.compile(rf"-hft|--[\w.-]*{_NAME}", re.IGNORECASE)
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
# A URL with a user or a query, a secret's name before `:` or `=`, or a token of a well-known form.
_HOLDS_SECRET = re.compile(
    rf"""://[^/\s]*@|://[^\s?]*\?|(?:{_NAME}|\bpass)["']?\s*[:=]|\bbearer\s|{_KNOWN_TOKEN}""", re.IGNORECASE
)
# A long run of letters with digits in it, a UUID, or a token of a well-known form.
_TOKEN_IN_PATH = re.compile(
    rf"(?=[a-z]*[0-9])[a-z0-9]{{16}}|(?:[0-9a-f]{{4}}-){{4}}[0-9a-f]{{12}}|{_KNOWN_TOKEN}", re.IGNORECASE
)
_URL_PASSWORD = re.compile(r"(?<=://)[^/]*(?=@)")


class NotStored(BadInput):
    """A secret was withheld from the file, and the cluster has none to put in its place."""


def _flags_of(words: Sequence[str]) -> list[str]:
    """For each word, the flag that it is or that it follows."""
    flags = [""]
    for word in words:
        name = word.partition("=")[0]
        flags.append(name if _FLAG.fullmatch(name) else flags[-1])
    return flags[1:]


def _withheld_words(words: Sequence[str]) -> list[str]:
    shown = []
    for flag, word in zip(_flags_of(words), words, strict=True):
        start = f"{flag}=" if flag and word.startswith(f"{flag}=") else ""
        is_secret = _SECRET_FLAG.fullmatch(flag) or _HOLDS_SECRET.search(word.removeprefix(start))
        shown.append(start + KEPT if is_secret and word != flag else word)
    return shown


def _withheld_profile(profile: Profile) -> Profile:
    return profile.model_copy(update={"args": _withheld_words(profile.args)})


def _withheld_url(url: str) -> str:
    scheme, _, host, *path = _URL_PASSWORD.sub(f":{KEPT}", url, count=1).split("/")
    return "/".join([scheme, "", host, *(KEPT if _TOKEN_IN_PATH.search(part) else part for part in path)])


def _restored_urls(spec: ModelSpec, stored: list[str]) -> list[str]:
    """URLs that differ only in their secrets are told apart by their order."""
    found = list(spec.endpoints)
    for shown in dict.fromkeys(url for url in spec.endpoints if KEPT in url):
        places = [at for at, url in enumerate(spec.endpoints) if url == shown]
        urls = [url for url in stored if _withheld_url(url) == shown]
        if len(urls) != len(places):
            raise NotStored(
                f"model {spec.name} has {count(len(urls), 'endpoint')} like {shown}, and the file has "
                f"{len(places)}; write them all out, with their secrets in place of {KEPT}"
            )
        for at, url in zip(places, urls, strict=True):
            found[at] = url
    return found


def withheld(spec: ModelSpec) -> ModelSpec:
    """No value of `env` is shown, since any may be a secret."""
    spec = checks.tidied(spec)
    hidden = {
        "api_key": KEPT if spec.api_key else None,
        "endpoints": [_withheld_url(url) for url in spec.endpoints],
        "env": dict.fromkeys(sorted(spec.env), KEPT),
        "args": _withheld_words(spec.args),
        "profiles": [_withheld_profile(profile) for profile in spec.profiles],
    }
    return spec.model_copy(update=hidden)


def for_viewers(spec: ModelSpec) -> ModelSpec:
    """Only operators may read an engine's arguments."""
    spec = withheld(spec)
    profiles = [each.model_copy(update={"args": [KEPT] if each.args else []}) for each in spec.profiles]
    return spec.model_copy(update={"args": [KEPT] if spec.args else [], "profiles": profiles})


def withheld_change(change: ModelChange) -> ModelChange:
    """Its estimate has the engine's whole command line."""
    if (estimate := change.estimate) is None:
        return change
    entries = [
        each.model_copy(
            update={"profile": _withheld_profile(each.profile), "command": _withheld_words(each.command)}
        )
        for each in estimate.profiles
    ]
    return change.model_copy(update={"estimate": estimate.model_copy(update={"profiles": entries})})


def restored(spec: ModelSpec, earlier: ModelSpec | None) -> ModelSpec:
    """With the secrets of the stored model in place of `KEPT`. None goes to a place where it was not before."""
    if KEPT not in spec.model_dump_json():
        return spec
    spec = checks.tidied(spec)
    if earlier and spec in (withheld(earlier), for_viewers(earlier)):
        return earlier
    stored = checks.tidied(earlier) if earlier else ModelSpec.model_construct(name=spec.name)

    def kept(value: str | None, what: str) -> str:
        if value is None:
            raise NotStored(f"model {spec.name} has no {what} to keep; write its value in place of {KEPT}")
        return value

    def words(given: list[str], before: list[str]) -> list[str]:
        if given == [KEPT] and before:
            return before
        places = zip(_flags_of(before), _withheld_words(before), before, strict=True)
        secrets = [(flag, shown, word) for flag, shown, word in places if shown != word]
        found = list(given)
        for at, flag in enumerate(_flags_of(given)):
            if given[at] in (KEPT, f"{flag}={KEPT}"):
                match = next((each for each in secrets if each[:2] == (flag, given[at])), None)
                found[at] = kept(match[2] if match else None, f"secret in its {flag or '`args`'}")
                secrets = [each for each in secrets if each is not match]
        return found

    def profile(at: int, given: Profile) -> Profile:
        """It may have moved, or have been edited where it stands."""
        in_place = stored.profiles[at : at + 1]
        alike = [each for each in in_place + stored.profiles if _withheld_profile(each) == given]
        before = next((each.args for each in alike + in_place), [])
        return given.model_copy(update={"args": words(given.args, before)})

    endpoints = _restored_urls(spec, stored.endpoints)
    api_key = kept(stored.api_key, "`api_key`") if spec.api_key == KEPT else spec.api_key
    if spec.api_key == KEPT and (new := [url for url in endpoints if url not in stored.endpoints]):
        raise BadInput(
            f"model {spec.name}: the stored `api_key` is not sent to a new endpoint, as {_withheld_url(new[0])} is; "
            f"write the key in place of {KEPT}"
        )
    env = {
        name: kept(stored.env.get(name), f"{name} in its `env`") if value == KEPT else value
        for name, value in spec.env.items()
    }
    return spec.model_copy(
        update={
            "api_key": api_key,
            "endpoints": endpoints,
            "env": env,
            "args": words(spec.args, stored.args),
            "profiles": [profile(at, each) for at, each in enumerate(spec.profiles)],
        }
    )
