"""`harden`: attack a reward model, label what was found, retrain, and repeat."""
