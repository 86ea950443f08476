"""What is installed, what would be used and why. It is private, and imports no torch or plugin."""

from anyzero.tools.report.assembly import make_report
from anyzero.tools.report.schema import Report
from anyzero.tools.report.text import as_text

__all__ = ["Report", "as_text", "make_report"]
