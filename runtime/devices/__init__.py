"""The devices that stages run on."""
