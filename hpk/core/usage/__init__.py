"""What pods have cost, for `hpk usage`.

The kubelet keeps a journal with an entry for each pod in each of its jobs. journal.py has its entries, and folds old
ones into daily sums so that it stays small. summary.py adds them up, and advice.py suggests better requests.
"""
