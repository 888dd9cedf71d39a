# ACM on light components: entities of the oldest turns, a summary of older ones, the newest verbatim.
algorithm: acm
# MS_max, unless the window or another budget is less. Without it, ACM would do nothing on a million-token model.
budget: 16k
threshold: 0.75
