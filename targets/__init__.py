"""The devices that infc compiles for, and how layers are shared between them."""
