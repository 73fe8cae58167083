"""Quantised base weights: what each library's files hold (`formats`), and their one form in memory (`weight`)."""
