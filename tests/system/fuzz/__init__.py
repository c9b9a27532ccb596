"""Targets for atheris. Each module's check(data) raises if the product misbehaves on that input."""
