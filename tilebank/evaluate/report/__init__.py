"""One offline HTML page for a study or a single run, with its figures and tables as files beside it."""
