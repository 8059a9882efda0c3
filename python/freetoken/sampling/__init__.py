"""From a row of logits to a token, as a pure function of the request and the tokens before it."""
