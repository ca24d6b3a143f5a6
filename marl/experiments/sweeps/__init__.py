"""Many runs of one experiment, on Tune."""
