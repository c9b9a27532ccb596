"""The errors that kvpool raises to its callers."""


class PoolUnavailable(ConnectionError):
    """No master answered in time. The next call tries again."""


class ConfigError(ValueError):
    """A setting is invalid. The message names the setting and the fix."""
