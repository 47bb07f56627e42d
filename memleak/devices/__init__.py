"""The kinds of device, each with a probe that counts its tensor bytes."""
