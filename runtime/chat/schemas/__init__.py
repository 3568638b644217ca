"""Helpers that read JSON schemas, regular expressions and Lark grammars."""
