"""Linen modules. `contract.py` defines their interface, and `network.py` builds and calls them."""
