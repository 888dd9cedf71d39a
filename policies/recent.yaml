# The newest turns that fit the limit: the baseline that most clients use.
algorithm: recent
