"""Another name for `freetoken.grammar.constraint.constraint_to_grammar`."""

from freetoken.grammar.constraint import constraint_to_grammar as translate

__all__ = ["translate"]
