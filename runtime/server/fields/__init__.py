"""Reads the fields of request bodies by one table, which all APIs share."""
