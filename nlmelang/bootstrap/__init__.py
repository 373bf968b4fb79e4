"""The bootstrap: schemes, replicates, intervals, diagnostics and coverage."""
