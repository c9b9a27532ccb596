"""The versions of SGLang that kvpool supports."""

import re

from kvpool_client._common.errors import ConfigError

MINOR_VERSION = "1.0"
_FIRST_PATCH = 1


def check_version(version: str) -> None:
    """Raises ConfigError for a version whose pages or weight updates kvpool could misread."""
    found = re.match(r"(\d+\.\d+)\.(\d+)", version)
    if not (found and found[1] == MINOR_VERSION and int(found[2]) >= _FIRST_PATCH):
        oldest = f"{MINOR_VERSION}.{_FIRST_PATCH}"
        raise ConfigError(
            f"kvpool supports SGLang {oldest} and its later patches, but this is "
            f"{version}, whose KV it could misread. Install sglang~={oldest}."
        )
