"""An adapter for each format. It gives `Batch`es, and leaves their meaning to the reader."""
