"""Turns a layout's counts into a plan, which gives every step a bucket and a position in that bucket's order.

The mixture says how many steps each bucket gets, quotas say which sources fill them, the curriculum orders them, and a
keyed permutation picks the sequences. It needs only numpy and scipy.
"""
