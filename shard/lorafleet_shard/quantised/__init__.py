"""Quantised base models: what a config says (`schemes`), what its files hold (`formats`), and one form in memory."""
