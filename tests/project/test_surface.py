"""Tests that the public surface changes only when its snapshot is changed with it."""

import pytest
from support.surface import SNAPSHOT, surface

from kvpool_server.cli import main


def test_the_public_surface_is_the_recorded_one():
    recorded, found = set(SNAPSHOT.read_text().splitlines()), set(surface())
    assert sorted(recorded - found) == [], "users rely on these; see docs/compatibility.md"
    assert sorted(found - recorded) == [], "make these private, or see docs/compatibility.md"


@pytest.mark.parametrize("arguments", [["--vers"], ["config", "check", "--js"]])
def test_a_flag_cannot_be_abbreviated(arguments):
    with pytest.raises(SystemExit) as ended:
        main(arguments)
    assert ended.value.code == 2
