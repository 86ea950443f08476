"""What is installed, what would be used and why. This process imports no torch and no plugin."""

from anyzero.report.assembly import make_report
from anyzero.report.schema import Report
from anyzero.report.text import as_text

__all__ = ["Report", "as_text", "make_report"]
