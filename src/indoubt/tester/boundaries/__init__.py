"""What the agent talks to. Every boundary asks one injector whether a fault strikes here."""
