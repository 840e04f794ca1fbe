"""`inspect` and `reduce` for whole models: redundant channels, and the model without them."""
