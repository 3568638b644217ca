"""LoRA adapters as PEFT saves them: their settings, their files, and their matrices for one base."""
