"""Airbyte, both ways."""
