"""One batch buffer or episode buffer, spread over Ray actors."""
