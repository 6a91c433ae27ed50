"""Playing episodes, in this process or in workers, and storing them."""
