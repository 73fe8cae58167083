"""The router: owns every queue and ledger, and decides each step. It never imports torch. Private."""
