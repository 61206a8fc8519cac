from harness.report.page import printed_tables as printed_tables
