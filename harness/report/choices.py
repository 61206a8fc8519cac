from harness.report.contents import Choices as Choices
