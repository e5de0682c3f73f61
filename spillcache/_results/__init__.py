"""What a table's values come to, and the forms in which other tools take them.

Everything here streams within the table's budget. Optional packages are imported only when they are used.
"""
