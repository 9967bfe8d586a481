"""What only earlier releases' programs and checkpoints reach. Today's work runs without this folder."""
