"""What every frontend shares: the interface, an opened checkpoint and an imported model."""
