"""`infc bench`: a load of requests against an engine or a server, and what it measured."""
