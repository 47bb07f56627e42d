"""`%%memleak`, for IPython and Jupyter. `%load_ext memleak` registers it."""
