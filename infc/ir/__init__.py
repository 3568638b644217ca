"""The IR: values over one ragged token axis, with a text form, a verifier and an evaluator."""
