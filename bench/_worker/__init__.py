"""The program that every contender's ranks run.

Peers run it in environments that hold only NumPy and their own library. So, but for `_kungfu`, it
imports nothing of `kungfu` outside `kungfu.bench`.
"""
