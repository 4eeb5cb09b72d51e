"""From a name or a spec to the object that it stands for."""
