"""Exports of a version to formats that other tools read."""
