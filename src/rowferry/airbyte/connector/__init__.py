"""An Airbyte source connector as a job's input."""
