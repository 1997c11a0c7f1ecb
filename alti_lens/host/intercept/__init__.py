"""Ways to watch a running model without changing it: module hooks and torch's function modes."""
