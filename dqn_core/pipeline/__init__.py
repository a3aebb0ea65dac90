"""Taking a run through its stages: the plan, the schedule, and the session that the stages work on."""
