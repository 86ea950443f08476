"""Collectives that carry blocks of the codec in place of exact values, as in ZeRO++."""
