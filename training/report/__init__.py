"""The validation report and the monitoring page."""
