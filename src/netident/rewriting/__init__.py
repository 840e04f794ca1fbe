"""The verbs that give a model back in its own format, once `compare` has checked it."""
