"""report.html: one audit as a page that opens offline."""
