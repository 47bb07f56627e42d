"""The file through which a measured process and its supervisor talk."""
