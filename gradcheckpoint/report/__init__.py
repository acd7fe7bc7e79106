"""What a rewrite did, as data, text, JSON and HTML."""

from gradcheckpoint.report.data import Report

__all__ = ["Report"]
