"""Workers and stages on the machines of a Ray cluster. Nothing else imports Ray."""
