"""The batches that are yet to be stored. Their index comes from the sampler, from a key, or from nowhere."""
