"""How agents reach each other and their stores. Nothing here decides."""
