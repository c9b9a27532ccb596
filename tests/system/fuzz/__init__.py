"""Fuzz targets for atheris. Each module's check(data) raises if kvpool mishandles the input."""
