"""Reads the paths of files and folders, which other caches' manuals often write as URLs."""

import os
import re

# LMCache reads what follows file:// as the path, so file://cache/ is a relative one.
_FILE_URL = re.compile(r"file:(?://localhost(?=/)|//|(?=/))", re.IGNORECASE)
_OTHER_URL = re.compile(r"[a-z][a-z0-9+.-]*://|unix:", re.IGNORECASE)


def local_path(text: str) -> str:
    """Return the path that the text names. Raises ValueError, with the cause, if it names none."""
    if url := _FILE_URL.match(text):
        text = text[url.end() :]
        if not text:
            raise ValueError("names no path. Write one such as /mnt/nvme0")
    elif _OTHER_URL.match(text):
        raise ValueError("is a URL. Give a path on this host, such as /mnt/nvme0")
    elif os.path.exists(text):
        return text
    if text.lower() in ("none", "null", "true", "false"):
        raise ValueError(f"is not a path. Leave the setting out, or write ./{text}")
    if re.search(r"^\[|[${}*]", text) and not os.path.exists(text):
        raise ValueError("does not exist. kvpool does not expand variables, braces or * in a path")
    if re.search(r"\s/", text) and "," not in text and not os.path.exists(text):
        raise ValueError("is several paths. Where a list is allowed, put commas between them")
    return os.path.expanduser(text)


def split_folders(text: str) -> list[str]:
    """Split a comma-separated list, unless the whole text is the name of a folder that exists."""
    if os.path.isdir(text):
        return [text]
    return [item.strip() for item in text.split(",") if item.strip()]
