"""IR to IR. `pipeline` lists the passes in order."""
