"""The errors that kvpool raises on purpose."""


class PoolUnavailable(ConnectionError):
    """No master answered in time. The next call tries again."""


class ConfigError(ValueError):
    """A setting cannot work. The message names the setting and the fix."""
