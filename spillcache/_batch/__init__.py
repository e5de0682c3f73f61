"""From a model's output to flat leaves on the host. Knows nothing of files.

torch is never imported for its own sake: if the caller has not imported it, there are no tensors.
"""
