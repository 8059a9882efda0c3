"""Structured output through llguidance: from schemas to grammars, the trial compile, and matchers."""
