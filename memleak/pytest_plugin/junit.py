"""Keeps pytest's JUnit file valid: in its default family, xunit2, a test case has no properties."""

import pytest
from _pytest.junitxml import xml_key


def move_properties_to_suite(config: pytest.Config, report: pytest.TestReport) -> None:
    """Call this before pytest's own writer sees the report of a test's teardown."""
    writer = config.stash.get(xml_key, None)  # an xdist worker has none
    if writer and writer.family == "xunit2":
        own = [pair for pair in report.user_properties if str(pair[0]).startswith("memleak_")]
        report.user_properties = [pair for pair in report.user_properties if pair not in own]
        for name, value in own:
            writer.add_global_property(f"{report.nodeid}::{name}", str(value))
