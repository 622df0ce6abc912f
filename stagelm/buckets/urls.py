"""Which settings are URLs. This imports nothing heavy."""

import re

from stagelm.errors import StagelmError

HUB = "hf://"  # its data sets have a cache of their own

_URL = re.compile(r"([a-z][\w+.-]+::)*[a-z][\w+.-]+://", re.IGNORECASE)
_CREDENTIAL = re.compile(r"://[^/:]*:(?!\d+/)[^@]*@|https?://[^/]*@|\?[^/]*=", re.IGNORECASE)


def is_url(value: object) -> bool:
    if not isinstance(value, str) or (value.startswith(HUB) and not value.startswith(f"{HUB}buckets/")):
        return False
    return bool(_URL.match(value))


def check(url: str) -> None:
    if _CREDENTIAL.search(url):
        raise StagelmError(
            f"A URL that begins with {url.partition('://')[0]}:// has a password or a query, which a run would write "
            "down. Leave that out, and give credentials as the store's own tools take them."
        )
    if ".." in url.split("/"):
        raise StagelmError("A URL cannot have .. in it. Write out the place that is meant.")


def in_the_same_bucket(url: str, other: str) -> bool:
    return "::" not in url and url.split("/")[:3] == other.split("/")[:3]
