"""Small tools that the rest of the core builds on."""
