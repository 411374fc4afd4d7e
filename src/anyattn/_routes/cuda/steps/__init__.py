"""The steps that come before a main loop. Each adds a small kernel's launch to a `PlanBuilder`."""
