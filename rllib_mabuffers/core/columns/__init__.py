"""How values are stored: rings of typed arrays, frames or encoded objects, in memory or on disk."""
