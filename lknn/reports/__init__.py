"""This package makes report.json, and the page that is drawn from it."""
