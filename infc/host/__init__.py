"""The machine that infc runs on: its processor, its memory and their cgroup limits."""
