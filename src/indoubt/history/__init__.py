"""The shared vocabulary: events, schedules, findings, reports and their file formats."""
