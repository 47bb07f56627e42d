"""Makes weights that have only their header, from the config of a model of transformers."""
