"""Teaching: marks on a slide, a probe's guess from them, and saving both."""
