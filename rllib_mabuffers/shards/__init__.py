"""One batch buffer, spread over Ray actors."""
