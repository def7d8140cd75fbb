"""What a process tells of its work: metrics, traces, logs and profiles. None of them holds what users sent."""
