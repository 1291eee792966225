"""A job's input as an Airbyte source connector."""
