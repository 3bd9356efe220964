"""From a layout's counts to a plan: for every step, its bucket and its place in that bucket's order.

The mixture says how many steps each bucket gets, quotas say which sources fill them, the curriculum
orders them, and a keyed permutation picks the sequences. numpy only.
"""
