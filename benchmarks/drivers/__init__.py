"""Programs that run one workload once, and print its figures as a line of JSON."""
