"""One self-contained HTML page for a run, a comparison or a sweep, and its tables and figures as files."""

from harness.report.page import figure_images, write_report

__all__ = ["figure_images", "write_report"]
