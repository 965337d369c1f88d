"""`elasticctl lint`: the traps in a launch script."""
