"""The attack and defense contracts, and all that they are given to work with."""
