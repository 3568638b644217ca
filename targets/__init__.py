"""The devices that infc compiles for, their traits, and the planner that shares layers between them."""
