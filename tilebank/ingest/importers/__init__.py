"""Importing the features that STAMP, TRIDENT, CLAM, slide2vec and LazySlide extracted."""
