"""Metric checks: where a value is published, and what it should equal."""

from __future__ import annotations

from distlab.scenario.base import Part


class MetricCheck(Part):
    published: dict[str, object]
    equals: object
