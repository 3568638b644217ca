"""The engine's interface, and the loop that schedules, executes and updates each step."""
