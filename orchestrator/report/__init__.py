"""Tables and pages made from stored rows."""

from orchestrator.report.write import write_reports

__all__ = ["write_reports"]
