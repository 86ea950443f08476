"""What is installed, what would be used and why. It is private, and imports no torch or plugin."""

from anyzero.report.assembly import make_report
from anyzero.report.schema import Report
from anyzero.report.text import as_text

__all__ = ["Report", "as_text", "make_report"]
