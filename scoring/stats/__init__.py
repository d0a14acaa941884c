"""The statistics of validation and monitoring."""
