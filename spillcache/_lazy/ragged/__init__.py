"""The lazy graph's rows of differing shapes, and the operations that serve dense and ragged arrays alike."""
