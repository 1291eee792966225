"""What is stored: one database for each job, and a report for each run."""
