"""Where schedules become results: in local sandboxes, on a cluster, or from an interrupted check's file."""
