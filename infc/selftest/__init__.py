"""`infc selftest`: the cases that check, time and tune infc on whatever device is there."""
